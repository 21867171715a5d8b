// A primitive's results. Going through the dispatcher again would cost as much as the allocation.
#pragma once

#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

namespace torchlass::binding {

inline bool is_real_cuda(const at::Tensor& tensor) {
  return tensor.is_cuda() && !tensor.key_set().has(c10::DispatchKey::Python);
}

inline at::Tensor allocate(const at::Tensor& beside, c10::SymIntArrayRef sizes,
                           at::ScalarType dtype) {
  if (!is_real_cuda(beside)) return at::empty_symint(sizes, beside.options().dtype(dtype));
  return at::detail::empty_cuda(C10_AS_INTARRAYREF_SLOW(sizes), dtype, beside.device(), {});
}

inline at::Tensor allocate(const at::Tensor& beside, c10::SymIntArrayRef sizes,
                           c10::SymIntArrayRef strides, at::ScalarType dtype) {
  if (!is_real_cuda(beside))
    return at::empty_strided_symint(sizes, strides, beside.options().dtype(dtype));
  return at::detail::empty_strided_cuda(C10_AS_INTARRAYREF_SLOW(sizes),
                                        C10_AS_INTARRAYREF_SLOW(strides), dtype, beside.device());
}

}  // namespace torchlass::binding
