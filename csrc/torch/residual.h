// A branch is added to the residual stream after dropout or a scale, and a norm may follow.
#pragma once

#include "rows.h"

namespace torchlass::binding {

// stream + dropout(branch) * factor * scale. The scale is as `check_vectors` says, and cannot go
// with dropout. Dropout is torch's own operator, so it draws the mask that the stock code would.
at::Tensor residual(const at::Tensor& branch, const at::Tensor& stream, const OptionalTensor& scale,
                    double dropout, double factor, at::ScalarType dtype);

// The norm of such a sum, which backward keeps in `sum_dtype`.
at::Tensor normed_residual(const at::Tensor& branch, const at::Tensor& stream, double dropout,
                           double factor, at::ScalarType sum_dtype, const OptionalTensor& weight,
                           const OptionalTensor& bias, double epsilon, double weight_offset,
                           bool centers, at::ScalarType dtype);

// Their primitives follow the conventions of rows.h. See pass::Residual and pass::Summand.
at::Tensor add_residual_kernel(const at::Tensor& branch, const at::Tensor& stream,
                               const OptionalTensor& scale, double factor, at::ScalarType dtype);

// The gradients of the branch and the scale. Only the second needs the branch.
TwoTensors add_residual_backward_kernel(const at::Tensor& grad, const OptionalTensor& branch,
                                        const OptionalTensor& scale, const OptionalTensor& mask,
                                        double factor, OptionalDType of_branch,
                                        OptionalDType of_scale);

// The output. If the sum is given a dtype, also the sum and its statistics, for backward.
ThreeTensors normalize_sum_kernel(const at::Tensor& branch, const at::Tensor& stream,
                                  const OptionalTensor& weight, const OptionalTensor& bias,
                                  double factor, double epsilon, double weight_offset, bool centers,
                                  at::ScalarType dtype, OptionalDType of_sum);

// The gradients of the first four tensors of forward.
FourTensors normalize_sum_backward_kernel(const at::Tensor& grad, const at::Tensor& sum,
                                          const at::Tensor& statistics,
                                          const OptionalTensor& weight, const OptionalTensor& mask,
                                          double factor, double weight_offset, bool centers,
                                          OptionalDType of_branch, at::ScalarType of_stream,
                                          OptionalDType of_weight, OptionalDType of_bias);

namespace ops {
inline constexpr Operator<binding::residual> residual{"torchlass::residual"};
inline constexpr Operator<binding::normed_residual> normed_residual{"torchlass::normed_residual"};
inline constexpr Operator<add_residual_kernel> add_residual{"torchlass::add_residual"};
inline constexpr Operator<add_residual_backward_kernel> add_residual_backward{
    "torchlass::add_residual_backward"};
inline constexpr Operator<normalize_sum_kernel> normalize_sum{"torchlass::normalize_sum"};
inline constexpr Operator<normalize_sum_backward_kernel> normalize_sum_backward{
    "torchlass::normalize_sum_backward"};
}  // namespace ops

}  // namespace torchlass::binding
