// The primitives of norm(input) * activation(gate). They follow the conventions of rows.h.
#pragma once

#include "rows.h"

namespace torchlass::binding {

// The output, and the statistics that backward needs.
TwoTensors normalize_gated_kernel(const at::Tensor& input, const at::Tensor& gate,
                                  const OptionalTensor& weight, const OptionalTensor& bias,
                                  double epsilon, double weight_offset, bool centers,
                                  at::ScalarType dtype, std::string_view activation,
                                  bool for_backward);

// The gradients of the first four tensors of forward.
FourTensors normalize_gated_backward_kernel(const at::Tensor& grad, const at::Tensor& statistics,
                                            const at::Tensor& input, const at::Tensor& gate,
                                            const OptionalTensor& weight,
                                            const OptionalTensor& bias, double weight_offset,
                                            bool centers, std::string_view activation,
                                            OptionalDType of_input, OptionalDType of_gate,
                                            OptionalDType of_weight, OptionalDType of_bias);

namespace ops {
inline constexpr Operator<normalize_gated_kernel> normalize_gated{"torchlass::normalize_gated"};
inline constexpr Operator<normalize_gated_backward_kernel> normalize_gated_backward{
    "torchlass::normalize_gated_backward"};
}  // namespace ops

}  // namespace torchlass::binding
