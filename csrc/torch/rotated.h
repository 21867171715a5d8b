// The primitive for Q, K and V with RoPE in their epilogue. It is not differentiable.
#pragma once

#include "primitives.h"

namespace torchlass::binding {

// The input is [batch, positions, features], and the angles [batch or 1, positions, head width].
// It returns queries and keys as `rotate` does, and then the values. With `keeps_unrotated`, the
// queries and keys follow once more, as their norms got them.
std::vector<at::Tensor> rotated_linears_kernel(const at::Tensor& input, at::TensorList weights,
                                               const c10::List<OptionalTensor>& biases,
                                               const at::Tensor& cos, const at::Tensor& sin,
                                               const OptionalTensor& query_weight,
                                               const OptionalTensor& key_weight, double epsilon,
                                               double weight_offset, bool keeps_unrotated,
                                               std::string_view config);

namespace ops {
inline constexpr Operator<rotated_linears_kernel> rotated_linears{"torchlass::rotated_linears"};
}  // namespace ops

}  // namespace torchlass::binding
