// Backward formulas, written over the primitives with symbolic sizes. That lets torch.compile trace
// them, and lets them be differentiated again.
#include <ATen/ExpandUtils.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "primitives.h"

namespace torchlass::binding {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

bool is_given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

template <class... Tensors>
bool any_requires_grad(const Tensors&... tensors) {
  const auto requires_grad = [](const OptionalTensor& tensor) {
    return is_given(tensor) && tensor->requires_grad();
  };
  return at::GradMode::is_enabled() && (requires_grad(tensors) || ...);
}

// All leading dimensions as rows. Spelled out, because -1 is ambiguous for an empty tensor.
at::Tensor as_matrix(const at::Tensor& tensor) {
  if (tensor.dim() == 2) return tensor;
  c10::SymInt rows = 1;
  for (int dim = 0; dim < tensor.dim() - 1; ++dim) rows *= tensor.sym_size(dim);
  return tensor.reshape_symint({rows, tensor.sym_size(-1)});
}

// A GEMM aligns an operand by itself. Doing it here lets two GEMMs share the pass.
at::Tensor aligned_for_sharing(const at::Tensor& matrix) {
  if (!matrix.unsafeGetTensorImpl()->has_symbolic_sizes_strides() &&
      matrix.storage_offset() % 8 != 0) {
    return ops::align(matrix);
  }
  for (const auto& [inner, outer] : {std::pair{-1, -2}, std::pair{-2, -1}}) {
    const c10::SymInt pitch = matrix.sym_stride(outer);
    if (TORCH_GUARD_OR_TRUE(matrix.sym_stride(inner).sym_eq(1)) &&
        TORCH_GUARD_OR_TRUE((pitch % 8).sym_eq(0)) && TORCH_GUARD_OR_TRUE(pitch.sym_ne(0))) {
      return matrix;
    }
  }
  return ops::align(matrix);
}

at::Tensor scaled(const at::Tensor& tensor, double factor) {
  return factor == 1 ? tensor : tensor.mul(factor);
}

struct Gemm : torch::autograd::Function<Gemm> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& a, const at::Tensor& b,
                            const OptionalTensor& bias, const OptionalTensor& source, double alpha,
                            double beta, bool float_output, std::string_view config,
                            bool config_required) {
    // Each operand is needed only for the other's gradient.
    ctx->save_for_backward(
        {b.requires_grad() ? a : at::Tensor(), a.requires_grad() ? b : at::Tensor()});
    const bool b_is_transposed = TORCH_GUARD_OR_FALSE(b.sym_stride(-1).sym_ne(1)) &&
                                 TORCH_GUARD_OR_FALSE(b.sym_stride(-2).sym_eq(1));
    ctx->saved_data["options"] = c10::ivalue::Tuple::create(
        {alpha, beta, std::string(config), a.scalar_type(), b.dim() == 3, b_is_transposed,
         is_given(bias), is_given(source) ? c10::IValue(source->sym_sizes()) : c10::IValue()});
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return ops::gemm(a, b, bias, source, alpha, beta, float_output, config, config_required);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    const at::Tensor &a = saved[0], &b = saved[1], &grad = grads[0];
    const c10::ArrayRef<c10::IValue> options = ctx->saved_data["options"].toTupleRef().elements();
    const double alpha = options[0].toDouble(), beta = options[1].toDouble();
    const std::string_view config = options[2].toStringView();
    const at::ScalarType dtype = options[3].toScalarType();
    const bool batched = options[4].toBool(), b_is_transposed = options[5].toBool(),
               has_bias = options[6].toBool();
    const c10::IValue& source_sizes = options[7];

    const bool needs_a = b.defined() && ctx->needs_input_grad(0),
               needs_b = a.defined() && ctx->needs_input_grad(1);
    const auto product = [&](const at::Tensor& left, const at::Tensor& right) {
      return ops::gemm(left, right, {}, {}, alpha, 0, false, config, false);
    };
    // Unless this is differentiated again, its views need no tracking, which takes host time.
    std::optional<at::AutoDispatchBelowADInplaceOrView> below_autograd;
    if (!at::GradMode::is_enabled()) below_autograd.emplace();
    variable_list result(9);
    if (needs_a || needs_b) {
      at::Tensor dy = batched ? grad : as_matrix(grad);
      if (dy.scalar_type() != dtype) dy = dy.to(dtype);
      if (needs_a && needs_b) dy = aligned_for_sharing(dy);
      if (needs_a) {
        c10::SymDimVector sizes(grad.sym_sizes());
        sizes.back() = b.sym_size(-1);
        result[0] = product(dy, b.mT());
        if (result[0].dim() != grad.dim()) result[0] = result[0].view_symint(sizes);
      }
      if (needs_b) {
        // In b's own layout, or accumulating it would cost a transposing copy.
        const at::Tensor x = batched ? a : as_matrix(a);
        result[1] = b_is_transposed ? product(x.mT(), dy.mT()).mT() : product(dy.mT(), x.mT());
      }
    }
    if (has_bias && ctx->needs_input_grad(2)) result[2] = as_matrix(grad).sum(0);
    if (!source_sizes.isNone() && ctx->needs_input_grad(2 + has_bias)) {
      result[3] = scaled(at::sum_to(grad, source_sizes.toSymIntVector()), beta);
    }
    return result;
  }
};

at::Tensor gemm_autograd(const at::Tensor& a, const at::Tensor& b, const OptionalTensor& bias,
                         const OptionalTensor& source, double alpha, double beta, bool float_output,
                         std::string_view config, bool config_required) {
  if (any_requires_grad(a, b, bias, source)) {
    return Gemm::apply(a, b, bias, source, alpha, beta, float_output, config, config_required);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return ops::gemm(a, b, bias, source, alpha, beta, float_output, config, config_required);
}

void gemm_into_autograd(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                        const OptionalTensor& bias, const OptionalTensor& source, double alpha,
                        double beta, std::string_view config) {
  TORCH_CHECK(!any_requires_grad(out, a, b, bias, source),
              "torchlass: functions with out=... arguments don't support automatic "
              "differentiation, but one of the "
              "arguments requires grad");
  torch::autograd::impl::bump_version(out);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  ops::gemm_into(out, a, b, bias, source, alpha, beta, config);
}

struct Align : torch::autograd::Function<Align> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext*, const at::Tensor& tensor) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return ops::align(tensor);
  }

  static variable_list backward(AutogradContext*, const variable_list& grads) { return grads; }
};

at::Tensor align_autograd(const at::Tensor& tensor) { return Align::apply(tensor); }

}  // namespace

TORCH_LIBRARY_IMPL(torchlass, Autograd, library) {
  library.impl("gemm", TORCH_FN(gemm_autograd));
  library.impl("gemm_into", TORCH_FN(gemm_into_autograd));
  library.impl("align", TORCH_FN(align_autograd));
}

}  // namespace torchlass::binding
