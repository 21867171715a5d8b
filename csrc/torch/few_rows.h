// The primitives for decoding. See gemm::NormedLayers. They are not differentiable.
#pragma once

#include "primitives.h"

namespace torchlass::binding {

// Each layer's output after the input's RMSNorm. With no epsilon there is no norm. At most one of
// these follows: an activation, which gates two layers; a residual, for one layer; or the rotation
// of the first two layers' heads, by angles of [..., head_width].
std::vector<at::Tensor> few_rows_kernel(const at::Tensor& input, at::TensorList weights,
                                        const c10::List<OptionalTensor>& biases,
                                        const OptionalTensor& norm_weight,
                                        std::optional<double> epsilon, double weight_offset,
                                        std::string_view activation, const OptionalTensor& residual,
                                        const OptionalTensor& cos, const OptionalTensor& sin,
                                        bool interleaved, int64_t head_width);

// The same for packed weights.
std::vector<at::Tensor> packed_few_rows_kernel(
    const at::Tensor& input, at::TensorList values, at::TensorList scales,
    const c10::List<OptionalTensor>& zero_points, int64_t bits,
    const c10::List<OptionalTensor>& biases, const OptionalTensor& norm_weight,
    std::optional<double> epsilon, double weight_offset, std::string_view activation,
    const OptionalTensor& residual, const OptionalTensor& cos, const OptionalTensor& sin,
    bool interleaved, int64_t head_width);

namespace ops {
inline constexpr Operator<few_rows_kernel> few_rows{"torchlass::few_rows"};
inline constexpr Operator<packed_few_rows_kernel> packed_few_rows{"torchlass::packed_few_rows"};
}  // namespace ops

}  // namespace torchlass::binding
