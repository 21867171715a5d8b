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

  // Leading dimensions stay apart. An output is always fit to be used in place.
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

inline void check_width(const char* what, const c10::SymInt& width, int multiple,
                        const c10::SymInt& most) {
  TORCH_CHECK(width > 0 && width % multiple == 0 && width <= most, "torchlass: ", what,
              " must be a multiple of ", multiple, " up to ", most, ", got ", width);
}

}  // namespace torchlass::binding
