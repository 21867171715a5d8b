// What the backward formulas share. They are written over the primitives with symbolic sizes, which
// lets torch.compile trace them.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include <bit>

#include "operators.h"

namespace torchlass::binding {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

inline bool requires_grad(const OptionalTensor& tensor) {
  return is_given(tensor) && tensor->requires_grad();
}

template <class... Tensors>
bool any_requires_grad(const Tensors&... tensors) {
  return at::GradMode::is_enabled() && (requires_grad(tensors) || ...);
}

inline at::Tensor kept_if(bool needed, const OptionalTensor& tensor) {
  return needed && tensor ? *tensor : at::Tensor();
}

inline OptionalTensor if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// Applies a Function that saves its own outputs, and lists them in its last argument. Until saving
// ends, the node holds them and they hold the node. A saved-tensor hook that throws, as
// checkpointing's does to stop early, would leave that cycle behind.
template <class Function, class... Args>
at::Tensor apply_saving_outputs(Args&&... args) {
  variable_list outputs;
  try {
    return Function::apply(std::forward<Args>(args)..., &outputs)[0];
  } catch (...) {
    for (at::Tensor& output : outputs) output.detach_();
    throw;
  }
}

// What backward must know of a function's leading tensor arguments, by position, in one integer.
class InputTraits {
 public:
  InputTraits(std::initializer_list<OptionalTensor> inputs);
  explicit InputTraits(const c10::IValue& stored) : bits_(stored.toInt()) {}
  c10::IValue stored() const { return bits_; }

  // Autograd numbers only the tensors that were given.
  int edge(int input) const { return std::popcount(uint64_t(bits_) & ((1u << input) - 1)); }
  bool needs_grad(AutogradContext* ctx, int input) const {
    return (bits_ >> input & 1) && ctx->needs_input_grad(edge(input));
  }
  // Whether it is a leaf whose grad_dtype is float32.
  bool wants_float(int input) const { return bits_ >> (kFloatShift + input) & 1; }

 private:
  static constexpr int kFloatShift = 16;
  int64_t bits_ = 0;
};

// The dtypes of a node's tensor arguments, for their gradients.
class GradientTypes {
 public:
  static c10::IValue stored(std::initializer_list<OptionalTensor> inputs) {
    std::vector<int64_t> items{InputTraits(inputs).stored().toInt()};
    for (const OptionalTensor& input : inputs)
      items.push_back(int64_t(is_given(input) ? input->scalar_type() : at::kFloat));
    return items;
  }

  explicit GradientTypes(AutogradContext* ctx)
      : ctx_(ctx),
        items_(ctx->saved_data["types"].toIntVector()),
        traits_(c10::IValue(items_[0])) {}

  at::ScalarType of(int input) const {
    return traits_.wants_float(input) ? at::kFloat : at::ScalarType(items_[1 + input]);
  }
  OptionalDType if_needed(int input) const {
    return traits_.needs_grad(ctx_, input) ? OptionalDType(of(input)) : std::nullopt;
  }
  int edge(int input) const { return traits_.edge(input); }

  // Those that are needed, and none for the node's other arguments.
  variable_list only_needed(variable_list gradients, int arguments) const {
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!if_needed(i)) gradients[i].reset();
    }
    gradients.resize(arguments);
    return gradients;
  }

 private:
  AutogradContext* ctx_;
  std::vector<int64_t> items_;
  InputTraits traits_;
};

// Whether this backward is differentiated again, or runs under a vmap.
inline bool needs_composition(const at::Tensor& grad) {
  const c10::DispatchKeySet batched{c10::DispatchKey::Batched, c10::DispatchKey::FuncTorchBatched};
  return at::GradMode::is_enabled() || grad.key_set().has_any(batched);
}

// With gradients off, skips autograd's keys. Tracking a backward's views takes host time, and so
// does the stand-in for a primitive's derivative, which boxes every argument.
class BelowAutogradIfOff {
 public:
  BelowAutogradIfOff() {
    if (!at::GradMode::is_enabled()) below_autograd_.emplace();
  }

 private:
  std::optional<at::AutoDispatchBelowADInplaceOrView> below_autograd_;
};

inline void accumulate(at::Tensor& total, const at::Tensor& part) {
  total = total.defined() ? total.add(part) : part;
}

// All leading dimensions as rows, and back to those of `like`.
at::Tensor as_matrix(const at::Tensor& tensor);
at::Tensor with_rows_of(const at::Tensor& like, const at::Tensor& matrix);

// A GEMM aligns an operand by itself. Doing it first lets two GEMMs share the pass.
at::Tensor aligned_for_sharing(const at::Tensor& matrix);

// Whether a weight's rows, not its columns, are what lies apart in memory.
bool is_transposed(const at::Tensor& weight);

// The backward of y = alpha * x @ weight.mT + bias, for matrices or batches of them.
struct LinearBackward {
  struct Wanted {
    bool needed = false, as_float = false;
  };

  at::Tensor grad, x, weight;
  at::ScalarType dtype;
  Wanted for_x, for_weight, for_bias;
  // The weight's gradient then lies as the weight does, or accumulating it would cost a transpose.
  bool weight_is_transposed = false;
  // See accumulation.h. If the weight's gradient is added to it, there is none among the results.
  at::Tensor total;
  bool batched = false;
  double alpha = 1;
  std::string_view config;

  struct Gradients {
    at::Tensor x, weight, bias;
  };
  Gradients run() const;
};

inline LinearBackward::Wanted wanted(AutogradContext* ctx, InputTraits traits, int input) {
  return {traits.needs_grad(ctx, input), traits.wants_float(input)};
}

// The gradient of a tensor that was added to the output. If it was broadcast, autograd sums this.
inline at::Tensor addend_gradient(const at::Tensor& grad, bool as_float) {
  return as_float ? grad.to(at::kFloat) : grad;
}

inline void check_first_derivative_of_epilogue() {
  TORCH_CHECK(!at::GradMode::is_enabled(),
              "torchlass: an Epilogue has no second derivative, so it cannot be used with "
              "create_graph=True");
}

}  // namespace torchlass::binding
