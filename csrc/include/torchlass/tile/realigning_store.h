#pragma once

#include "torchlass/core/chunk.h"
#include "torchlass/core/tensor_ref.h"

namespace torchlass::tile {

// Writes tile number `index` of a strip of `count` shared tiles, to rows that may start on any
// element.
//
// Each row's accesses move left to the nearest 32-byte sector, so they are wide and aligned. They
// then begin in the tail of the previous tile, and leave this tile's tail to the next. Only the
// strip's two ends need narrow stores.
template <class Traits, class Layout, class Element>
TORCHLASS_HOST_DEVICE void store_realigned(const TensorView<Element>& out, int batch, Coord origin,
                                           int index, int count, const char* previous_tile,
                                           const char* tile, int thread) {
  constexpr int kSectorElements = 32 / sizeof(Element);
  constexpr int kCols = Traits::kCols;
  static_assert(kCols >= kSectorElements);
  // The columns that may be written, counted from this tile's first.
  const int begin = -index * kCols, end = smaller(kCols, out.extent.col - origin.col);
  if (index == 0) previous_tile = tile;

  const auto write = [&](int access, int further) {
    const Coord at = Traits::coord(thread, access);
    Element* row = out.ref.pointer(batch, {origin.row + at.row, 0}) + origin.col;
    const int shift = reinterpret_cast<uintptr_t>(row) / sizeof(Element) % kSectorElements;
    const int col = at.col + further - shift, skip = col & (Chunk::kElements - 1);
    const auto chunk_at = [&](int first) {
      const int offset = Layout::offset({at.row, first & (kCols - 1)});
      return *reinterpret_cast<const Chunk*>((first < 0 ? previous_tile : tile) + offset);
    };
    const Chunk chunk =
        Chunk::straddling(chunk_at(col - skip), chunk_at(col - skip + Chunk::kElements), skip);
    if (origin.row + at.row < out.extent.row) chunk.store(row + col, begin - col, end - col);
  };
  // A second round, in the strip's last tile only, writes that tile's tail.
  const int last_col = index + 1 == count ? kCols + kSectorElements : kCols;
  if constexpr (Traits::kAccesses == 2) {
    // The warp runs alone here, so only a second access can hide the first one's latency.
    TORCHLASS_NO_UNROLL
    for (int further = 0; further < last_col; further += kCols)
      write(0, further), write(1, further);
  } else {
    TORCHLASS_NO_UNROLL
    for (int access = 0; access < Traits::kAccesses; ++access) {
      if (origin.row + Traits::coord(thread, access).row >= out.extent.row) break;
      TORCHLASS_NO_UNROLL
      for (int further = 0; Traits::coord(thread).col + further < last_col; further += kCols)
        write(access, further);
    }
  }
}

}  // namespace torchlass::tile
