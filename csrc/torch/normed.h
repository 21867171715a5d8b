// The primitive for decoding. See gemm::NormedLayers. It is not differentiable.
#pragma once

#include "primitives.h"

namespace torchlass::binding {

// Each layer's output, or with an activation the gated product of the two. Given angles of
// [..., head width], with a row for each of the input's, it rotates the first two layers' heads.
std::vector<at::Tensor> normed_linears_kernel(const at::Tensor& input,
                                              const OptionalTensor& norm_weight, double epsilon,
                                              double weight_offset, at::TensorList weights,
                                              const c10::List<OptionalTensor>& biases,
                                              std::string_view activation,
                                              const OptionalTensor& cos, const OptionalTensor& sin,
                                              bool interleaved);

namespace ops {
inline constexpr Operator<normed_linears_kernel> normed_linears{"torchlass::normed_linears"};
}  // namespace ops

}  // namespace torchlass::binding
