// Checks tensors for the kernels that take pass::Rows, and lowers them.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "allocation.h"
#include "gemm_call.h"
#include "primitives.h"

namespace torchlass::binding {

inline pass::Type type_of(at::ScalarType dtype) {
  if (dtype == at::kFloat) return pass::Type::kFloat32;
  return dtype == at::kHalf ? pass::Type::kFloat16 : pass::Type::kBFloat16;
}

inline pass::Type type_of(const at::Tensor& tensor) { return type_of(tensor.scalar_type()); }

// Kernels read rows 16 bytes at a time.
inline bool is_dense_and_aligned(const at::Tensor& tensor) {
  return tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

// Lowers one pass's tensors, and keeps the copies and the workspaces that it needs.
class RowPass {
 public:
  explicit RowPass(const at::Tensor& input) : input_(input), guard_(input.device()) {}

  // Keeps a stride for each leading dimension. It copies a tensor whose rows are not aligned, which
  // never happens to an output that was just allocated.
  pass::Rows strided(const OptionalTensor& given) {
    if (!is_given(given) || given->numel() == 0) return {};
    const at::Tensor& tensor = *given;
    pass::Rows rows{const_cast<void*>(tensor.const_data_ptr()), type_of(tensor)};
    uintptr_t addresses = reinterpret_cast<uintptr_t>(rows.data);
    for (int dim = 0; dim + 1 < tensor.dim(); ++dim) {
      rows.strides[dim] = tensor.size(dim) > 1 ? tensor.stride(dim) : 0;
      addresses |= rows.strides[dim] * tensor.element_size();
    }
    if (tensor.stride(-1) == 1 && addresses % 16 == 0) return rows;
    return strided(kept_.emplace_back(tensor.clone(at::MemoryFormat::Contiguous)));
  }

  // All leading dimensions count as one.
  pass::Rows folded(const OptionalTensor& tensor) {
    if (!is_given(tensor) || tensor->numel() == 0) return {};
    const int64_t width = tensor->size(-1);
    if (!is_dense_and_aligned(*tensor))
      return strided(kept_.emplace_back(tensor->reshape({-1, width})));
    return {const_cast<void*>(tensor->const_data_ptr()), type_of(*tensor), {width}};
  }

  const bool* mask(const OptionalTensor& tensor) {
    if (!is_given(tensor)) return nullptr;
    if (is_dense_and_aligned(*tensor)) return tensor->const_data_ptr<bool>();
    return mask(kept_.emplace_back(tensor->clone(at::MemoryFormat::Contiguous)));
  }

  runtime::Scratch scratch() {
    return [this](size_t bytes) {
      return kept_.emplace_back(allocate(input_, {int64_t(bytes)}, at::kByte)).mutable_data_ptr();
    };
  }

 private:
  const at::Tensor& input_;
  c10::DeviceGuard guard_;
  c10::SmallVector<at::Tensor, 2> kept_;
};

inline void check_beside(const at::Tensor& input, const char* name, const OptionalTensor& tensor,
                         c10::SymIntArrayRef sizes) {
  if (!is_given(tensor)) return;
  check_same_device(name, *tensor, input);
  check_kernel_dtype(*tensor);
  TORCH_CHECK(tensor->sym_sizes() == sizes, "torchlass: ", name, " must have shape ", sizes,
              ", but has ", tensor->sym_sizes());
}

inline void check_mask(const at::Tensor& input, const OptionalTensor& mask) {
  if (!is_given(mask)) return;
  check_same_device("the mask", *mask, input);
  TORCH_CHECK(mask->scalar_type() == at::kBool && mask->sym_sizes() == input.sym_sizes(),
              "torchlass: the mask must be boolean and have shape ", input.sym_sizes(), ", but is ",
              mask->scalar_type(), " of shape ", mask->sym_sizes());
}

// A vector is one row, or has a row for each index of the input's first few dimensions, such as its
// samples. It then has the input's rank, so that it broadcasts.
inline void check_vectors(const at::Tensor& input, const char* name, const OptionalTensor& tensor) {
  if (!is_given(tensor)) return;
  if (tensor->dim() != input.dim()) return check_beside(input, name, tensor, input.sym_size(-1));
  c10::SymDimVector sizes(input.sym_sizes());
  for (int dim = input.dim() - 2; dim >= 0 && tensor->sym_size(dim) == 1; --dim) sizes[dim] = 1;
  check_beside(input, name, tensor, sizes);
}

inline int rows_in(const OptionalTensor& tensor) {
  return is_given(tensor) ? checked_extent(tensor->numel() / tensor->size(-1)) : 1;
}

// With no dtype it is not wanted, and has no elements.
inline at::Tensor empty_if(std::optional<at::ScalarType> dtype, c10::SymIntArrayRef sizes,
                           const at::Tensor& like) {
  at::Tensor result =
      dtype ? allocate(like, sizes, *dtype) : allocate(like, {0}, like.scalar_type());
  check_kernel_dtype(result);
  return result;
}

inline void check_width(const char* what, const c10::SymInt& width, int multiple,
                        const c10::SymInt& most) {
  TORCH_CHECK(width > 0 && width % multiple == 0 && width <= most, "torchlass: ", what,
              " must be a multiple of ", multiple, " up to ", most, ", got ", width);
}

}  // namespace torchlass::binding
