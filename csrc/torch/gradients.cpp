#include "gradients.h"

#include "accumulation.h"
#include "gemm_call.h"

namespace torchlass::binding {

InputTraits::InputTraits(std::initializer_list<OptionalTensor> inputs) {
  int position = 0;
  for (const OptionalTensor& input : inputs) {
    const bool wants_float =
        requires_grad(input) && input->is_leaf() && input->grad_dtype() == at::kFloat;
    bits_ |= (is_given(input) | wants_float << kFloatShift) << position++;
  }
}

at::Tensor as_matrix(const at::Tensor& tensor) {
  if (tensor.dim() == 2) return tensor;
  // Spelled out, because -1 is ambiguous for an empty tensor.
  c10::SymInt rows = 1;
  for (int dim = 0; dim < tensor.dim() - 1; ++dim) rows *= tensor.sym_size(dim);
  return tensor.reshape_symint({rows, tensor.sym_size(-1)});
}

at::Tensor with_rows_of(const at::Tensor& like, const at::Tensor& matrix) {
  if (matrix.dim() == like.dim()) return matrix;
  c10::SymDimVector sizes(like.sym_sizes());
  sizes.back() = matrix.sym_size(-1);
  return matrix.view_symint(sizes);
}

at::Tensor aligned_for_sharing(const at::Tensor& matrix) {
  // What a float32 GEMM copies, if anything, depends on its config.
  if (!is_sixteen_bits(matrix.scalar_type())) return matrix;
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

bool is_transposed(const at::Tensor& weight) {
  return TORCH_GUARD_OR_FALSE(weight.sym_stride(-1).sym_ne(1)) &&
         TORCH_GUARD_OR_FALSE(weight.sym_stride(-2).sym_eq(1));
}

// The total as the weight's GEMM would write it, if it can.
static at::Tensor fitting_total(const LinearBackward& backward) {
  const at::Tensor& total = backward.total;
  const at::ScalarType dtype = backward.for_weight.as_float ? at::kFloat : backward.dtype;
  if (!total.defined() || total.scalar_type() != dtype) return {};
  const at::Tensor sum = backward.weight_is_transposed ? total.mT() : total;
  return sum.is_contiguous() ? sum : at::Tensor();
}

LinearBackward::Gradients LinearBackward::run() const {
  const auto product = [&](const at::Tensor& left, const at::Tensor& right, bool as_float,
                           std::string_view preferred) {
    return PlainGemm{.a = left,
                     .b = right,
                     .b_is_k_by_n = true,
                     .alpha = alpha,
                     .float_output = as_float,
                     .config = preferred,
                     .config_required = false}
        .run();
  };
  Gradients result;
  at::Tensor dy;
  if (for_x.needed || for_weight.needed) {
    dy = batched ? grad : as_matrix(grad);
    if (dy.scalar_type() != dtype) dy = dy.to(dtype);
    if (for_x.needed && for_weight.needed) dy = aligned_for_sharing(dy);
  }
  if (for_x.needed) {
    result.x = with_rows_of(grad, product(dy, weight, for_x.as_float, config));
  }
  if (for_weight.needed) {
    // A sum over the batch cannot be invariant to it, and may need to split K.
    const std::string_view any_order =
        config.substr(config.starts_with(kInvariantPrefix) ? kInvariantPrefix.size() : 0);
    const at::Tensor rows = batched ? x : as_matrix(x);
    const at::Tensor &left = weight_is_transposed ? rows : dy,
                     &right = weight_is_transposed ? dy : rows;
    // A 16-bit GEMM can sum dy on its way, unless that is rounded, must be differentiable, or never
    // runs.
    const bool sums_dy = for_bias.needed && is_sixteen_bits(grad.scalar_type()) &&
                         !at::GradMode::is_enabled() && !batched &&
                         TORCH_GUARD_OR_TRUE(rows.sym_size(-1).sym_ne(0));
    const at::Tensor sum = any_order.empty() ? fitting_total(*this) : at::Tensor();
    if (sums_dy && sum.defined()) {
      result.bias =
          ops::add_gemm_with_sums(sum, left, right, weight_is_transposed, alpha, for_bias.as_float);
    } else if (sums_dy) {
      std::tie(result.weight, result.bias) =
          ops::gemm_with_sums(left, right, weight_is_transposed, alpha, for_weight.as_float,
                              for_bias.as_float, any_order);
    } else if (sum.defined()) {
      ops::gemm_into(sum, left.mT(), right.mT(), {}, sum, alpha, 1, "");
    } else {
      result.weight = product(left.mT(), right, for_weight.as_float, any_order);
    }
    if (weight_is_transposed && result.weight.defined()) result.weight = result.weight.mT();
  }
  if (for_bias.needed && !result.bias.defined()) {
    result.bias =
        as_matrix(grad).sum(0, false, for_bias.as_float ? at::kFloat : grad.scalar_type());
  }
  return result;
}

}  // namespace torchlass::binding
