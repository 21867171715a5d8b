// Finds the `.grad` that a backward may add to by itself, which spares autograd's own pass over it.
//
// Such a tensor is called a total. The node then returns no gradient for that input.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "operators.h"
#include "primitives.h"

namespace torchlass::binding {

// The total of the leaf at this edge. It is undefined if there is none, or if anything, such as a
// hook, could notice that no gradient came along the edge.
at::Tensor total_behind(torch::autograd::Node& node, size_t edge);

// The same for a C++ function's backward, whose node may not be the one that autograd is running.
template <class Function>
at::Tensor total_behind(torch::autograd::AutogradContext* ctx, size_t edge) {
  const auto running = torch::autograd::get_current_node();
  auto* const own = dynamic_cast<torch::autograd::CppNode<Function>*>(running.get());
  return own && &own->ctx_ == ctx ? total_behind(*own, edge) : at::Tensor();
}

// The total of each of the running node's arguments. `wanted` has the dtype of each one's gradient,
// if it takes one. No two totals are the same tensor. The result is empty if no edge has one.
std::vector<at::Tensor> running_totals(const std::vector<OptionalDType>& wanted);

// Whether the running node's gradients, but for its first `skipped`, all go unseen into a `.grad`.
bool accumulates_unseen(size_t skipped);

// `gemm_with_sums`, whose product is added to a total with contiguous rows. It returns the sums.
at::Tensor add_gemm_with_sums_kernel(const at::Tensor& total, const at::Tensor& left,
                                     const at::Tensor& right, bool sums_of_right, double alpha,
                                     bool float_sums);

namespace ops {
inline constexpr Operator<add_gemm_with_sums_kernel> add_gemm_with_sums{
    "torchlass::add_gemm_with_sums"};
}  // namespace ops

// Checks that a GEMM of these operands can read and write the total in place.
void check_total(const at::Tensor& total, c10::SymIntArrayRef sizes, at::TensorList operands);

}  // namespace torchlass::binding
