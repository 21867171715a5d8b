// One GEMM in terms of tensors, and its lowering to the kernels' arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "family.h"
#include "tape.h"

namespace torchlass::binding {

// A caller's Config as text; empty leaves the choice to the cost model. Backward only prefers it.
// A prefix asks for batch invariance. As an argument it reaches backward and compiled graphs too.
inline constexpr std::string_view kInvariantPrefix = "invariant ";

// In a Config's place, these ask for torch's GEMM, and for the planner's choice among the kernels.
inline constexpr std::string_view kTorch = "torch", kAnyKernel = "any kernel";

struct ConfigRequest {
  std::string_view text;
  bool required = true;
  // Unlike kAnyKernel it is not part of a plan's key, so it costs nothing where no plan is torch's.
  bool may_go_to_torch = true;
};

// `a` is [..., m, k]. `b` is [n, k], or both have one batch dimension. Sources broadcast to
// `sizes`, which are the outputs'. See gemm::Arguments for the rest.
struct GemmCall {
  const Family* family;
  at::Tensor a, b, stacked_b;
  int segments = 1;
  Array<at::Tensor, gemm::kMaxSegments - 1> more_a, more_b, more_stacked_b;
  c10::SymDimVector sizes;
  bool float_output = false, padded_outputs = false;
  Array<at::Tensor, epilogue::kMaxTensors> outputs, sources, row_vectors;
  Array<at::Tensor, epilogue::kMaxColumnVectors> column_vectors;
  Array<at::Tensor, epilogue::kMaxReductions> reductions;
  std::string_view activation;
  epilogue::Scalars scalars;
  at::Tensor sums;
  bool sums_of_b = false;
  const int *leading_rows = nullptr, *leading_depth = nullptr;
  // With these, each row vector has a row for each group. See grouped.h.
  at::Tensor group_ends, picks;
  int spare_rows = 0;
  // For FP8 operands: the scales of their blocks, and the dtype that stands in for theirs.
  at::Tensor a_scales, b_scales;
  std::optional<at::ScalarType> half_dtype;
  // For a packed `b` and `stacked_b`, which are then bytes.
  Array<Packing, 2> packings;
  ConfigRequest config;

  at::ScalarType dtype() const { return half_dtype.value_or(a.scalar_type()); }

  c10::SymInt rows() const {
    return c10::multiply_integers(c10::SymIntArrayRef(sizes).slice(0, sizes.size() - 1));
  }
};

// One for each segment. Those along N share their `a`, and those along M their `b`.
using GemmCalls = c10::SmallVector<GemmCall, 1>;

// Each segment's arguments name the next's, so this stays where it is.
struct LoweredCalls {
  explicit LoweredCalls(const GemmCalls& calls);
  LoweredCalls(const LoweredCalls&) = delete;

  c10::SmallVector<gemm::Arguments, 1> segments;
  // Tensors whose rows could not be folded in place.
  std::vector<at::Tensor> copies;
};

void check(const GemmCall& call);
// Checks them all first. It drops those that have no elements.
void execute(GemmCalls& calls);

// Whether TMA and cp.async can read the operand as it lies. An absent one counts as aligned.
bool is_aligned(const gemm::Operand& operand, int element_bytes);

// The row stride of an aligned copy. Long rows start on whole cache lines.
inline int64_t aligned_stride(int64_t cols) { return round_up<int64_t>(cols, cols > 64 ? 64 : 8); }

runtime::Stream current_stream(const at::Tensor& tensor);

inline std::optional<runtime::Stream> stream_if_on_cuda(const at::Tensor& tensor) {
  note_launch();
  return tensor.is_cuda() ? std::optional(current_stream(tensor)) : std::nullopt;
}

void run_on_cpu(const GemmCalls& calls);
void run_on_cuda(const GemmCalls& calls);

// All three tensors are contiguous.
void activation_gradient_on_cpu(const at::Tensor& grad, const at::Tensor& pre,
                                const at::Tensor& result, epilogue::Activation activation);
void activation_gradient_on_cuda(const at::Tensor& grad, const at::Tensor& pre,
                                 const at::Tensor& result, epilogue::Activation activation);

// Copies a matrix, or a batch of them, to one whose rows are aligned.
void align_on_cuda(const at::Tensor& from, const at::Tensor& to);

// A tensor's last two or three dimensions.
TensorView<const void> matrix_view(const at::Tensor& tensor);

}  // namespace torchlass::binding
