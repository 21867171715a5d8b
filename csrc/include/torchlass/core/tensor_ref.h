#pragma once

#include <cstdint>

#include "torchlass/core/shape.h"

namespace torchlass {

// Distances in elements. Zero broadcasts.
struct Strides {
  int64_t batch = 0, row = 0, col = 0;
};

// A batch of matrices in memory. `Element` is void where the type is known only at run time.
template <class Element>
struct TensorRef {
  Element* data = nullptr;
  Strides stride;

  TORCHLASS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  // A signed batch would keep its upper half in a register, which the largest tiles lack.
  TORCHLASS_HOST_DEVICE Element* pointer(int batch, Coord at) const {
    return data + (unsigned(batch) * stride.batch + at.row * stride.row + at.col * stride.col);
  }

  template <class Other>
  TORCHLASS_HOST_DEVICE TensorRef<Other> as() const {
    return {static_cast<Other*>(data), stride};
  }

  TORCHLASS_HOST_DEVICE TensorRef transposed_if(bool transpose) const {
    return transpose ? TensorRef{data, {stride.batch, stride.col, stride.row}} : *this;
  }

  // Whether rows are contiguous, and each starts on a multiple of `elements`.
  TORCHLASS_HOST_DEVICE bool rows_aligned_to(int elements, int element_bytes) const {
    return stride.col == 1 && stride.row % elements == 0 && stride.batch % elements == 0 &&
           reinterpret_cast<uintptr_t>(data) % (elements * element_bytes) == 0;
  }
};

// A TensorRef that knows its size.
template <class Element>
struct TensorView {
  TensorRef<Element> ref;
  Coord extent;
  int batches = 1;

  TORCHLASS_HOST_DEVICE decltype(auto) at(int batch, Coord coord) const {
    return *ref.pointer(batch, coord);
  }

  template <class Other>
  TORCHLASS_HOST_DEVICE TensorView<Other> as() const {
    return {ref.template as<Other>(), extent, batches};
  }

  TORCHLASS_HOST_DEVICE TensorView transposed_if(bool transpose) const {
    return {ref.transposed_if(transpose), extent.transposed_if(transpose), batches};
  }
};

}  // namespace torchlass
