// A window that ends where a tile's group of rows does, so that TMA drops the next group's rows.
#pragma once

#include "torchlass/epilogue/window.h"

namespace torchlass::epilogue {

// A tile's plane holds its group, and the low bits of the row where its window ends. That row is
// near the tile, so those bits are enough, and a consumer needs no further register.
struct GroupPlane {
  static constexpr int kEndBits = 12, kMaxGroups = 1 << (31 - kEndBits);

  static TORCHLASS_HOST_DEVICE int of(int group, int end) {
    return group << kEndBits | (end & ((1 << kEndBits) - 1));
  }

  // From this row to the window's end. It is negative past that.
  static TORCHLASS_HOST_DEVICE int rows_left(int plane, int row) {
    return int(unsigned(plane - row) << (32 - kEndBits)) >> (32 - kEndBits);
  }
};

// TMA loads may touch the start of their tensor map, so sources need `kRows` rows of memory before
// their first.
template <bool kTransposed>
struct GroupWindow {
  static constexpr int kRows = 128;

  static TORCHLASS_HOST_DEVICE TilePlace place(int plane, Coord origin) {
    const Coord at = origin.transposed_if(kTransposed);
    const int left = GroupPlane::rows_left(plane, at.row);
    return {at.row + left, Coord{kRows - left, at.col}.transposed_if(kTransposed)};
  }

  static TORCHLASS_HOST_DEVICE bool holds(int plane, int row) {
    return GroupPlane::rows_left(plane, row) > 0;
  }
  static TORCHLASS_HOST_DEVICE int vector_plane(int plane) { return plane >> GroupPlane::kEndBits; }
};

}  // namespace torchlass::epilogue
