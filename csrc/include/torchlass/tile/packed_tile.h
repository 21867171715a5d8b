// What a kernel knows of a packed weight, however its tiles reach shared memory.
#pragma once

#include "torchlass/core/array.h"
#include "torchlass/core/packing.h"
#include "torchlass/tile/shared_tile.h"

namespace torchlass::tile {

// A stage has room for 8 bits a value, and with 4 each stacked part fills the first half of its
// room.
template <int kExtent, int kDepth>
struct PackedTile {
  // Where a row's first 16 bytes lie.
  template <int kBits>
  static TORCHLASS_HOST_DEVICE int offset(int part, int row) {
    return part * kExtent * kDepth +
           SharedTile<uint8_t, kExtent, kDepth * kBits / 8>::offset({row, 0});
  }
};

// The scales and zero points of `kStacked` weights, which have the same format and groups.
template <int kStacked>
struct PackedGroups {
  Array<Packing, kStacked> packings;
  // The places of the last scale and of the last word of zero points.
  int last_scale, last_word;

  PackedGroups() = default;
  PackedGroups(const Array<Packing, kStacked>& packings, int rows) : packings(packings) {
    const int groups = packings[0].scales.stride.row;
    last_scale = rows * groups - 1;
    last_word = ceil_div(rows, 32 / packings[0].bits()) * groups - 1;
  }

  TORCHLASS_DEVICE bool is_narrow() const { return packings[0].format == Packing::kInt4; }
};

}  // namespace torchlass::tile
