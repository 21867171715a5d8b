// The primitives of FP8. None is differentiable.
#pragma once

#include "primitives.h"

namespace torchlass::binding {

// a @ b.mT + bias + source in `dtype`, for each b, by an FP8 family. `a` is [..., m, k] and a b is
// [n, k]. Scales of one dimension are the rows'. Others are [rows, k / 128], with a row for every
// 128 of b's unless the family has strips, and may have rows to spare.
//
// With `ends`, a b and its scales have one more dimension for the groups of a's rows. Rows past the
// last group are not written.
std::vector<at::Tensor> scaled_gemm_kernel(std::string_view family, const at::Tensor& a,
                                           const at::Tensor& a_scales, at::TensorList bs,
                                           at::TensorList b_scales,
                                           const c10::List<OptionalTensor>& biases,
                                           const OptionalTensor& source, const OptionalTensor& ends,
                                           at::ScalarType dtype, std::string_view config);

// Adds one such product to a total (see accumulation.h).
void add_scaled_gemm_kernel(const at::Tensor& total, std::string_view family, const at::Tensor& a,
                            const at::Tensor& a_scales, const at::Tensor& b,
                            const at::Tensor& b_scales);

// Rounds up to three matrices to e4m3, as one. They lie side by side, or above each other if
// `stacks`, and each takes whole blocks of 128. `plain` and `transposed` say how many rows of that
// copy share a scale, or with 0 that it is not wanted.
//
// It returns each copy and its scales, and then rows that add up to the columns' sums. What is not
// wanted is empty.
std::vector<at::Tensor> to_fp8_kernel(at::TensorList matrices, bool stacks, int64_t plain,
                                      int64_t transposed, bool sums);

// `to_fp8` of a norm's result, with its plain copy in strips. Then the norm's statistics.
std::vector<at::Tensor> normed_to_fp8_kernel(const at::Tensor& input, const OptionalTensor& weight,
                                             const OptionalTensor& bias, double epsilon,
                                             double weight_offset, bool centers,
                                             at::ScalarType dtype, int64_t transposed);

// The plain copy of activation(pre[0]) * pre[1] and its scales, in strips. The second may be left
// out. With `keeps_pre`, the values and scales of each of `pre` follow, as a pass::KeptMatrix.
std::vector<at::Tensor> hidden_to_fp8_kernel(at::TensorList pre, std::string_view activation,
                                             bool keeps_pre);

// `to_fp8` of the gradients of `pre`, in strips, given that of the hidden layer. Then the layer's
// own transposed copy and its scales, in squares. `kept` is what `keeps_pre` added.
std::vector<at::Tensor> hidden_gradients_to_fp8_kernel(const OptionalTensor& grad,
                                                       at::TensorList kept,
                                                       std::string_view activation, bool plain,
                                                       bool transposed, bool sums, bool hidden);

}  // namespace torchlass::binding
