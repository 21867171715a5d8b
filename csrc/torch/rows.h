// The primitives of norms and rotations. None is differentiable. See pass::Norm and pass::Rotation.
// A result that is not wanted has no elements, and a gradient is wanted if it is given a dtype.
#pragma once

#include "operators.h"

namespace torchlass::binding {

using TwoTensors = std::tuple<at::Tensor, at::Tensor>;
using ThreeTensors = std::tuple<at::Tensor, at::Tensor, at::Tensor>;
using FourTensors = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

// The output, and the statistics that backward needs. The weight and the bias may have a row for
// each sample, as `check_vectors` says.
TwoTensors normalize_kernel(const at::Tensor& input, const OptionalTensor& weight,
                            const OptionalTensor& bias, const OptionalTensor& addend,
                            double epsilon, double weight_offset, bool centers,
                            at::ScalarType dtype, bool for_backward);

// The same. With no dtype it finds only the statistics, for a pass that applies the norm itself.
TwoTensors run_norm(const at::Tensor& input, const OptionalTensor& weight,
                    const OptionalTensor& bias, const OptionalTensor& addend, double epsilon,
                    double weight_offset, bool centers, OptionalDType dtype, bool for_backward);

// The gradients of the input, with `addend` added, of the weight and of the bias. Then forward's
// output again.
FourTensors normalize_backward_kernel(const at::Tensor& grad, const at::Tensor& input,
                                      const at::Tensor& statistics, const OptionalTensor& weight,
                                      const OptionalTensor& bias, const OptionalTensor& addend,
                                      double weight_offset, bool centers, OptionalDType of_input,
                                      OptionalDType of_weight, OptionalDType of_bias,
                                      OptionalDType of_result);

// Queries and keys are [batch, heads, positions, width], and come back with each token's heads
// together. The angles are [batch or 1, positions, rotated].
TwoTensors rotate_kernel(const at::Tensor& query, const at::Tensor& key, const at::Tensor& cos,
                         const at::Tensor& sin, const OptionalTensor& query_weight,
                         const OptionalTensor& key_weight, double epsilon, double weight_offset,
                         bool interleaved, at::ScalarType dtype);

// The gradients of the queries, the keys and the two weights. It needs the inputs only for a norm.
FourTensors rotate_backward_kernel(const at::Tensor& query_grad, const at::Tensor& key_grad,
                                   const OptionalTensor& query, const OptionalTensor& key,
                                   const at::Tensor& cos, const at::Tensor& sin,
                                   const OptionalTensor& query_weight,
                                   const OptionalTensor& key_weight, double epsilon,
                                   double weight_offset, bool interleaved, at::ScalarType dtype,
                                   OptionalDType of_weights);

namespace ops {
inline constexpr Operator<normalize_kernel> normalize{"torchlass::normalize"};
inline constexpr Operator<normalize_backward_kernel> normalize_backward{
    "torchlass::normalize_backward"};
inline constexpr Operator<rotate_kernel> rotate{"torchlass::rotate"};
inline constexpr Operator<rotate_backward_kernel> rotate_backward{"torchlass::rotate_backward"};
}  // namespace ops

}  // namespace torchlass::binding
