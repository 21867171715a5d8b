// One GEMM in terms of tensors, and its lowering to the kernels' arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "torchlass/gemm/arguments.h"

namespace torchlass::binding {

// A caller's Config as text; empty leaves the choice to the cost model. Backward only prefers it.
struct ConfigRequest {
  std::string_view text;
  bool required = true;
};

// `a` is [..., m, k]. `b` is [n, k], or both have one batch dimension. Sources broadcast to the
// outputs.
struct GemmCall {
  at::Tensor a, b;
  Array<at::Tensor, 1> outputs, sources, vectors;
  epilogue::Scalars scalars;
  ConfigRequest config;
};

struct LoweredCall {
  gemm::Arguments args;
  // Tensors whose rows could not be folded in place.
  std::vector<at::Tensor> copies;
};

LoweredCall lower(const GemmCall& call);

// Whether TMA and cp.async can read the operand as it lies.
bool is_aligned(const gemm::Operand& operand);

// The row stride of an aligned copy. Long rows start on whole cache lines.
inline int64_t aligned_stride(int64_t cols) { return round_up<int64_t>(cols, cols > 64 ? 64 : 8); }

void run_on_cpu(const GemmCall& call);
void run_on_cuda(const GemmCall& call);

// Copies a matrix, or a batch of them, to one whose rows are aligned.
void align_on_cuda(const at::Tensor& from, const at::Tensor& to);

// A tensor's last two or three dimensions.
TensorView<const void> matrix_view(const at::Tensor& tensor);

}  // namespace torchlass::binding
