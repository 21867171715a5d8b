#include "accumulation.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include "allocation.h"
#include "gemm_call.h"

namespace torchlass::binding {
namespace {

using torch::autograd::Node;

// DDP and DeepSpeed hook the node, and users the tensor.
bool is_hooked(Node& accumulator) {
  return !accumulator.pre_hooks().empty() || !accumulator.post_hooks().empty() ||
         !accumulator.tensor_pre_hooks().empty() || accumulator.tensor_post_acc_grad_hooks();
}

// `autograd.grad` captures a gradient, and `backward(inputs=...)` may leave it out.
bool will_accumulate(Node& accumulator) {
  const auto* const chosen = torch::autograd::get_current_graph_task_exec_info();
  if (!chosen || chosen->empty()) return chosen != nullptr;
  const auto found = chosen->find(&accumulator);
  return found != chosen->end() && found->second.needed_ && !found->second.captures_;
}

// Null, unless the edge's gradient goes into a leaf's `.grad`, and nothing sees it on the way.
const at::Tensor* unseen_leaf(Node& node, size_t edge) {
  auto* const accumulator =
      dynamic_cast<torch::autograd::AccumulateGrad*>(node.next_edge(edge).function.get());
  if (!accumulator || at::GradMode::is_enabled() || torch::autograd::AnomalyMode::is_enabled() ||
      !node.post_hooks().empty() || is_hooked(*accumulator) || !will_accumulate(*accumulator) ||
      accumulator->stream() != node.stream()) {
    return nullptr;
  }
  return &accumulator->variable;
}

}  // namespace

at::Tensor total_behind(Node& node, size_t edge) {
  const at::Tensor* const leaf = unseen_leaf(node, edge);
  if (!leaf) return {};
  const at::Tensor& grad = leaf->grad();
  const bool is_plain = grad.defined() && !at::isTensorSubclassLike(grad) && !grad.is_neg() &&
                        !grad.requires_grad() && !grad.is_inference() && !grad._is_zerotensor() &&
                        grad.layout() == at::kStrided && grad.is_non_overlapping_and_dense() &&
                        grad.device() == leaf->device() && grad.sizes() == leaf->sizes();
  if (!is_plain) return {};
  // Backward's kernels run below the key that counts writes.
  torch::autograd::impl::bump_version(grad);
  return grad;
}

std::vector<at::Tensor> running_totals(const std::vector<OptionalDType>& wanted) {
  const auto node = torch::autograd::get_current_node();
  std::vector<at::Tensor> by_edge;
  for (size_t edge = 0; node && edge < node->num_outputs(); ++edge) {
    if (node->next_edge(edge).is_valid()) by_edge.push_back(total_behind(*node, edge));
  }
  // A view that was made without gradients asks for one, but has no edge.
  if (std::ranges::count_if(wanted, &OptionalDType::has_value) != std::ssize(by_edge) ||
      std::ranges::none_of(by_edge, &at::Tensor::defined)) {
    return {};
  }
  std::vector<at::Tensor> totals(wanted.size());
  for (size_t i = 0, next = 0; i < wanted.size(); ++i) {
    if (!wanted[i]) continue;
    const at::Tensor& total = by_edge[next++];
    const auto is_same = [&](const at::Tensor& other) {
      return other.defined() && other.const_data_ptr() == total.const_data_ptr();
    };
    // One launch may add to several totals at once, so a `.grad` that two edges share is left out.
    if (total.defined() && total.scalar_type() == wanted[i] &&
        std::ranges::count_if(by_edge, is_same) == 1) {
      totals[i] = total;
    }
  }
  return totals;
}

bool accumulates_unseen(size_t skipped) {
  const auto node = torch::autograd::get_current_node();
  for (size_t edge = skipped; node && edge < node->num_outputs(); ++edge) {
    if (!unseen_leaf(*node, edge)) return false;
  }
  return bool(node);
}

void check_total(const at::Tensor& total, c10::SymIntArrayRef sizes, at::TensorList operands) {
  TORCH_CHECK(total.sym_sizes() == sizes && total.is_contiguous(),
              "torchlass: the total must be contiguous and have shape ", sizes, ", but has ",
              total.sym_sizes());
  for (const at::Tensor& operand : operands) at::assert_no_overlap(total, operand);
}

at::Tensor add_gemm_with_sums_kernel(const at::Tensor& total, const at::Tensor& left,
                                     const at::Tensor& right, bool sums_of_right, double alpha,
                                     bool float_sums) {
  check_matrix("left", left), check_matrix("right", right);
  TORCH_CHECK(is_sixteen_bits(left.scalar_type()) &&
                  TORCH_GUARD_OR_TRUE((sums_of_right ? left : right).sym_size(1).sym_ne(0)),
              "torchlass: the operands must have 16 bits, and the product may not be empty");
  GemmCalls calls;
  GemmCall& call =
      calls.emplace_back(plain_call(left.t(), right.t(), total.scalar_type() == at::kFloat));
  check_total(total, call.sizes, {left, right});
  call.scalars.alpha = alpha, call.scalars.beta = 1;
  call.outputs[0] = call.sources[0] = total;
  call.sums_of_b = sums_of_right;
  const at::Tensor sums = call.sums =
      allocate(left, {call.sizes[sums_of_right]}, float_sums ? at::kFloat : left.scalar_type());
  execute(calls);
  return sums;
}

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  library.def(
      "add_gemm_with_sums(Tensor(a!) total, Tensor left, Tensor right, bool sums_of_right, "
      "float alpha, bool float_sums) -> Tensor");
  define_everywhere(library, "add_gemm_with_sums", TORCH_FN(add_gemm_with_sums_kernel));
}

}  // namespace torchlass::binding
