// The primitive for decoding. See gemm::NormedLayers. It is not differentiable.
#pragma once

#include "primitives.h"

namespace torchlass::binding {

// Each layer's output, or with an activation the gated product of the two. With no epsilon, the
// input has no norm. The first outputs then go through these in turn:
//   an RMSNorm for each of `later_weights`, of every head if the weight is as long as one;
//   the sum with a residual, or the rotation of two layers' heads by angles of [..., rotated].
std::vector<at::Tensor> normed_linears_kernel(
    const at::Tensor& input, at::TensorList weights, const c10::List<OptionalTensor>& biases,
    const OptionalTensor& norm_weight, std::optional<double> epsilon, double weight_offset,
    std::string_view activation, const OptionalTensor& residual, at::TensorList later_weights,
    double later_epsilon, double later_offset, const OptionalTensor& cos, const OptionalTensor& sin,
    bool interleaved, int64_t head_width);

namespace ops {
inline constexpr Operator<normed_linears_kernel> normed_linears{"torchlass::normed_linears"};
}  // namespace ops

}  // namespace torchlass::binding
