// Norms and rotations with their gradients. The tensors are as the primitives of rows.h take them.
#pragma once

#include "rows.h"

namespace torchlass::binding {

// The result, and then an alias of the input if it `forks` and autograd records the input. The
// alias's gradient is added in this norm's backward.
std::vector<at::Tensor> recorded_norm(const at::Tensor& input, const OptionalTensor& residual,
                                      const OptionalTensor& weight, const OptionalTensor& bias,
                                      double epsilon, double weight_offset, bool centers,
                                      at::ScalarType dtype, bool forks);

// The angles get no gradient.
TwoTensors recorded_rotation(const at::Tensor& query, const at::Tensor& key, const at::Tensor& cos,
                             const at::Tensor& sin, const OptionalTensor& query_weight,
                             const OptionalTensor& key_weight, double epsilon, double weight_offset,
                             bool interleaved, at::ScalarType dtype);

// The gradients of a norm's input and weight, in differentiable steps. Autograd sums the second.
TwoTensors composed_norm_gradients(const at::Tensor& dy, const at::Tensor& input,
                                   const at::Tensor& weight, double epsilon, double weight_offset,
                                   bool centers);

}  // namespace torchlass::binding
