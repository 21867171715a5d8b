#pragma once

#include "torchlass/core/tensor_ref.h"

namespace torchlass::tile {

// One warp writes a shared tile of 16-bit elements to rows that may start on any element. Each lane
// takes one `Access` of a row, so neighbours still write neighbouring bytes.
template <class Layout, class Access, class Element>
TORCHLASS_HOST_DEVICE void store_narrow(const TensorView<Element>& out, int batch, Coord origin,
                                        const char* tile, int lane) {
  constexpr int kElements = sizeof(Access) / sizeof(Element);
  constexpr int kLanes = smaller(Layout::kCols / kElements, kWarpSize);
  constexpr int kRowsAtOnce = kWarpSize / kLanes;
  static_assert(Layout::kRows % kRowsAtOnce == 0);
  const int first_row = lane / kLanes, rows = out.extent.row - origin.row;
  const int cols = smaller(int{Layout::kCols}, out.extent.col - origin.col);
  TORCHLASS_NO_UNROLL
  for (int col = lane % kLanes * kElements; col < cols; col += kLanes * kElements) {
    Element* to = out.ref.pointer(batch, {origin.row + first_row, 0}) + origin.col + col;
#pragma unroll 8
    for (int i = 0; i < Layout::kRows; i += kRowsAtOnce, to += kRowsAtOnce * out.ref.stride.row) {
      const int row = first_row + i;
      const Access value = *reinterpret_cast<const Access*>(tile + Layout::offset({row, col}));
      if (row < rows) *reinterpret_cast<Access*>(to) = value;
    }
  }
}

template <class Layout, class Element>
TORCHLASS_HOST_DEVICE void store_unaligned(const TensorView<Element>& out, int batch, Coord origin,
                                           const char* tile, int lane) {
  if (out.ref.rows_aligned_to(2, sizeof(Element)) && out.extent.col % 2 == 0) {
    store_narrow<Layout, uint32_t>(out, batch, origin, tile, lane);
  } else {
    store_narrow<Layout, uint16_t>(out, batch, origin, tile, lane);
  }
}

}  // namespace torchlass::tile
