// One GEMM in terms of tensors, and its lowering to the kernels' arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "torchlass/gemm/arguments.h"

namespace torchlass::binding {

// A caller's Config as text; empty leaves the choice to the cost model. Backward only prefers it.
// A prefix asks for batch invariance. As an argument it reaches backward and compiled graphs too.
inline constexpr std::string_view kInvariantPrefix = "invariant ";

struct ConfigRequest {
  std::string_view text;
  bool required = true;
};

// One of the FAMILIES of torchlass/_menu.py. An operand in another major is copied.
struct Family {
  std::string_view name;
  int operands, outputs;
  std::optional<Major> major_a, major_b;
};

inline constexpr Family kLinear{"linear", 2, 1};
inline constexpr Family kPair{"pair", 4, 1, Major::kK, Major::kMN};
inline constexpr Family kActivation{"activation", 2, 2, Major::kK};
inline constexpr Family kActivationGradient{"activation_gradient", 2, 2, Major::kK};
inline constexpr Family kGated{"gated", 3, 3, Major::kK, Major::kK};
inline constexpr Family kGatedGradient{"gated_gradient", 2, 3, Major::kK, Major::kMN};
inline constexpr std::string_view kCustomPrefix = "custom_";

// `a` is [..., m, k]. `b` is [n, k], or both have one batch dimension. Sources broadcast to the
// outputs.
struct GemmCall {
  Family family = kLinear;
  at::Tensor a, b, second_a, second_b;
  Array<at::Tensor, epilogue::kMaxTensors> outputs, sources, row_vectors;
  Array<at::Tensor, epilogue::kMaxColumnVectors> column_vectors;
  std::string_view activation;
  epilogue::Scalars scalars;
  at::Tensor sums;
  bool sums_of_b = false;
  ConfigRequest config;
};

struct LoweredCall {
  gemm::Arguments args;
  // Tensors whose rows could not be folded in place.
  std::vector<at::Tensor> copies;
};

LoweredCall lower(const GemmCall& call);

// Whether TMA and cp.async can read the operand as it lies. An absent one counts as aligned.
bool is_aligned(const gemm::Operand& operand, int element_bytes);

// The row stride of an aligned copy. Long rows start on whole cache lines.
inline int64_t aligned_stride(int64_t cols) { return round_up<int64_t>(cols, cols > 64 ? 64 : 8); }

void run_on_cpu(const GemmCall& call);
void run_on_cuda(const GemmCall& call);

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
