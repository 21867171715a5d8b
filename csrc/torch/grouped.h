// The launches of grouped GEMMs and of an expert layer. They are no operators: Python's call them,
// on real tensors that they have checked, and that are not empty.
#pragma once

#include "gemm_call.h"
#include "primitives.h"

namespace torchlass::binding {

// `execute`, or with `ends` one call whose rows come in groups.
void execute_with_groups(GemmCalls& calls, const OptionalTensor& ends);

// The rows of memory that a source must have before its first.
int64_t window_rows();

// `operands` are an `a` and its `bs`, for each segment along K. Only groups of rows have several.
//
// With `bs` of [groups, n, k], `ends` divides the rows of `a`, and the outputs are [m, n]. Rows
// past the last group stay as they are. With one of [n, k] it divides K, and they are [groups, m,
// n]. It returns the reductions.
//
// A source of the second kind is added to its output, and may be that same tensor.
//
// The first `a` may have more rows than the outputs, for the last tiles' loads to run on into.
//
// A family that gathers takes `picks`, which index the rows of `a`.
std::vector<at::Tensor> grouped_gemm(
    std::string_view family, const std::vector<at::Tensor>& operands, const at::Tensor& ends,
    const OptionalTensor& picks, const std::vector<OptionalTensor>& outputs,
    const std::vector<OptionalTensor>& row_vectors, const std::vector<at::Tensor>& column_vectors,
    const std::vector<at::Tensor>& sources, std::string_view activation, std::string_view config);

// Zeroes the rows after the last group. The matrix must be contiguous and start on 16 bytes.
void zero_rows_past(const at::Tensor& matrix, const at::Tensor& ends);

// The results of pass::Sorting, in its order.
std::vector<at::Tensor> sort_choices(const at::Tensor& choices, int64_t experts);

// See pass::Combination. The result has the shape and the dtype of the last addend, if there is
// one.
at::Tensor combine_slots(const at::Tensor& rows, const OptionalTensor& slots,
                         const OptionalTensor& weights, const std::vector<at::Tensor>& addends);

// See pass::Gating. With `weights` it is backward, and returns the gradients of `pre` and of those.
std::vector<at::Tensor> gate_rows(const at::Tensor& pre, const at::Tensor& hidden,
                                  const OptionalTensor& weights, std::string_view activation,
                                  double limit, double offset, bool interleaved);

// Each slot gets its token's row. Those of no expert are not written.
at::Tensor spread_tokens(const at::Tensor& matrix, const at::Tensor& slots);

// The whole layer, by gemm::ChosenExperts. Both of its widths are multiples of 8.
at::Tensor chosen_experts(const at::Tensor& input, const at::Tensor& routing_weights,
                          const at::Tensor& first_weight, const at::Tensor& last_weight,
                          const OptionalTensor& first_bias, const OptionalTensor& last_bias,
                          const at::Tensor& choices, std::string_view activation);

}  // namespace torchlass::binding
