// Input checks. They work on symbolic sizes, and name the offending values and the rule.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/core/Tensor.h>

namespace torchlass::binding {

// Leaves room for the tiles that hang over an edge.
inline constexpr int64_t kMaxExtent = (int64_t{1} << 31) - 4096;

inline int checked_extent(int64_t size) {
  TORCH_CHECK(size <= kMaxExtent, "torchlass: a GEMM dimension may be at most ", kMaxExtent,
              ", got ", size);
  return size;
}

inline void check_same_device(const char* name, const at::Tensor& tensor, const at::Tensor& input) {
  TORCH_CHECK(tensor.device() == input.device(),
              "torchlass: all tensors must be on the same device, but the input is on ",
              input.device(), " and ", name, " is on ", tensor.device());
}

inline void check_dtype(const char* name, const at::Tensor& tensor, at::ScalarType dtype) {
  TORCH_CHECK(tensor.scalar_type() == dtype, "torchlass: ", name, " must have the dtype ", dtype,
              " to match the other tensors, but has ", tensor.scalar_type());
}

inline void check_like_input(const char* name, const at::Tensor& tensor, const at::Tensor& input) {
  check_same_device(name, tensor, input);
  TORCH_CHECK(tensor.scalar_type() == input.scalar_type(), "torchlass: ", name,
              " must have the dtype ", input.scalar_type(), " to match the input, but has ",
              tensor.scalar_type(), ". Cast one of them, or use torch.autocast");
}

inline void check_matrix(const char* name, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.dim() == 2, "torchlass: ", name, " must be a matrix, but has shape ",
              tensor.sym_sizes());
}

inline void check_length(const char* name, const at::Tensor& tensor, const c10::SymInt& size) {
  TORCH_CHECK(tensor.dim() == 1 && tensor.sym_size(0) == size, "torchlass: ", name,
              " must have shape [", size, "], but has ", tensor.sym_sizes());
}

inline bool is_sixteen_bits(at::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16;
}

inline void check_kernel_dtype(const at::Tensor& tensor) {
  TORCH_CHECK(is_sixteen_bits(tensor.scalar_type()) || tensor.scalar_type() == at::kFloat,
              "torchlass: the kernels take float16, bfloat16 and float32, got ",
              tensor.scalar_type());
}

inline void check_broadcasts(const char* name, const at::Tensor& tensor,
                             c10::SymIntArrayRef sizes) {
  TORCH_CHECK(at::is_expandable_to(tensor.sym_sizes(), sizes), "torchlass: ", name, " of shape ",
              tensor.sym_sizes(), " does not broadcast to the output's shape ", sizes);
}

// `depth_dim` is the dimension of `other` that is summed over.
inline void check_operands(const at::Tensor& input, const char* name, const at::Tensor& other,
                           int depth_dim) {
  TORCH_CHECK(input.dim() > 0 && other.dim() > 0,
              "torchlass: both operands need at least one dimension, but the input has shape ",
              input.sym_sizes(), " and ", name, " has shape ", other.sym_sizes());
  check_like_input(name, other, input);
  TORCH_SYM_CHECK(input.sym_size(-1).sym_eq(other.sym_size(depth_dim)),
                  "torchlass: the inner dimensions must match, but the input has shape ",
                  input.sym_sizes(), " and ", name, " has shape ", other.sym_sizes());
}

}  // namespace torchlass::binding
