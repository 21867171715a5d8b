// The few operators that launch kernels. Everything else, backward included, is written over them.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <optional>
#include <string_view>

#include "checks.h"

namespace torchlass::binding {

using OptionalTensor = std::optional<at::Tensor>;

inline bool is_given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

inline at::Tensor or_undefined(const OptionalTensor& tensor) {
  return tensor.value_or(at::Tensor());
}

// Calls the operator `name`, which has the signature of `kKernel`, through the dispatcher.
template <auto kKernel>
struct Operator;

template <class Result, class... Args, Result (*kKernel)(Args...)>
struct Operator<kKernel> {
  const char* name;

  Result operator()(Args... args) const {
    static const auto handle =
        c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Result(Args...)>();
    return handle.call(args...);
  }
};

// For a kernel that takes real and fake tensors alike, and runs only inside other autograd nodes.
void define_everywhere(torch::Library& library, const char* name, auto kernel) {
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta})
    library.impl(name, torch::dispatch(key, torch::CppFunction(kernel)));
  library.impl(name, torch::dispatch(c10::DispatchKey::Autograd,
                                     torch::autograd::autogradNotImplementedFallback()));
}

// alpha * a @ b.mT + bias + beta * source. See GemmCall for the shapes. With `b_is_k_by_n` it
// is a @ b: a transposed view would come between a parameter and its float32 gradient.
at::Tensor gemm_kernel(const at::Tensor& a, const at::Tensor& b, const OptionalTensor& bias,
                       const OptionalTensor& source, double alpha, double beta, bool float_output,
                       std::string_view config, bool config_required, bool b_is_k_by_n);

// The same into `out`, which may have any strides and may overlap the inputs. Not differentiable.
void gemm_into_kernel(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                      const OptionalTensor& bias, const OptionalTensor& source, double alpha,
                      double beta, std::string_view config);

// alpha * left.T @ right, and the column sums of `left`, or of `right`. Not differentiable.
std::tuple<at::Tensor, at::Tensor> gemm_with_sums_kernel(const at::Tensor& left,
                                                         const at::Tensor& right,
                                                         bool sums_of_right, double alpha,
                                                         bool float_output, bool float_sums,
                                                         std::string_view config);

// Any Family. The operands are a and its b's: one, a stacked pair, or one for each segment along N.
// Those take turns of the other lists, and of the results. Each further segment along K has its b's
// and then its a, and one along M only its a. It returns the first `outputs` of the stores and then
// the reductions, less those in the bit mask `skipped`. Stores have aligned rows if `pad_rows`. Not
// differentiable.
std::vector<at::Tensor> gemm_fused_kernel(std::string_view family, at::TensorList operands,
                                          const c10::List<OptionalTensor>& row_vectors,
                                          const c10::List<OptionalTensor>& column_vectors,
                                          const c10::List<OptionalTensor>& sources,
                                          std::string_view activation, at::ArrayRef<double> scalars,
                                          int64_t outputs, bool float_output, bool pad_rows,
                                          std::string_view config, int64_t skipped);

// A copy of a matrix, or of a batch of them, whose rows are padded to start on 16 bytes.
at::Tensor align_kernel(const at::Tensor& tensor);

// `grad` carried back through the activation of `pre`. Not differentiable.
at::Tensor activation_gradient_kernel(const at::Tensor& grad, const at::Tensor& pre,
                                      std::string_view activation);

namespace ops {
inline constexpr Operator<activation_gradient_kernel> activation_gradient{
    "torchlass::activation_gradient"};
inline constexpr Operator<gemm_kernel> gemm{"torchlass::gemm"};
inline constexpr Operator<gemm_into_kernel> gemm_into{"torchlass::gemm_into"};
inline constexpr Operator<align_kernel> align{"torchlass::align"};
inline constexpr Operator<gemm_with_sums_kernel> gemm_with_sums{"torchlass::gemm_with_sums"};
inline constexpr Operator<gemm_fused_kernel> gemm_fused{"torchlass::gemm_fused"};
}  // namespace ops

// gemm's arguments by name.
struct PlainGemm {
  const at::Tensor &a, &b;
  bool b_is_k_by_n = false;
  OptionalTensor bias, source;
  double alpha = 1, beta = 1;
  bool float_output = false;
  std::string_view config;
  bool config_required = true;

  at::Tensor run() const {
    return ops::gemm(a, b, bias, source, alpha, beta, float_output, config, config_required,
                     b_is_k_by_n);
  }
};

// gemm_fused's arguments by name.
struct FusedGemm {
  std::string_view family;
  std::vector<at::Tensor> operands;
  std::vector<OptionalTensor> row_vectors, column_vectors, sources;
  std::string_view activation;
  at::ArrayRef<double> scalars;
  int64_t outputs = 1, skipped = 0;
  bool float_output = false, pad_rows = false;
  std::string_view config;

  std::vector<at::Tensor> run() const {
    // AOTInductor would pass None for an empty list.
    const auto list = [](const std::vector<OptionalTensor>& tensors) {
      c10::List<OptionalTensor> found(tensors);
      if (found.empty()) found.push_back(std::nullopt);
      return found;
    };
    return ops::gemm_fused(family, operands, list(row_vectors), list(column_vectors), list(sources),
                           activation, scalars, outputs, float_output, pad_rows, config, skipped);
  }
};

// The last row has its padding too, since kernels write whole chunks.
at::Tensor allocate_aligned_rows(const at::Tensor& beside, c10::SymIntArrayRef sizes,
                                 at::ScalarType dtype);

// A call of the `linear` family that has no tensors but its operands yet.
struct GemmCall;
GemmCall plain_call(const at::Tensor& a, const at::Tensor& b, bool float_output);

// The shape of a @ b.mT.
c10::SymDimVector product_sizes(const at::Tensor& a, const at::Tensor& b);

}  // namespace torchlass::binding
