#pragma once

#include "torchlass/tile/operand_stream.h"
#include "torchlass/tile/shared_tile.h"

namespace torchlass::tile {

template <int kExtent, int kDepth, int kBits>
using PackedUnits = OperandTile<uint16_t, kExtent, kDepth * kBits / 16, Major::kK>;

// Copies one part of a `PackedTile` by cp.async, as a matrix of 16-bit units. Its callers count K
// in values.
template <int kExtent, int kDepth, int kBits, int kThreads>
class PackedStream : public AlignedStream<uint16_t, PackedUnits<kExtent, kDepth, kBits>, kThreads> {
  using Units = AlignedStream<uint16_t, PackedUnits<kExtent, kDepth, kBits>, kThreads>;

 public:
  using typename Units::Params;
  static constexpr int kValuesInUnit = 16 / kBits;

  // The view's columns are bytes.
  static Params lower(TensorView<const void> view, const int64_t*) {
    require(view.ref.rows_aligned_to(Chunk::kBytes, 1) && view.extent.col % 2 == 0,
            "this kernel needs a packed weight with 16-byte aligned rows of even length");
    view.ref.stride.batch /= 2, view.ref.stride.row /= 2, view.extent.col /= 2;
    return Units::lower(view, nullptr);
  }

  TORCHLASS_DEVICE PackedStream(const Params& params, int batch, int row, int k)
      : Units(params, batch, row, k / kValuesInUnit) {}

  // The rest of the last unit is the row's padding, which meets zeros.
  TORCHLASS_DEVICE void copy_edge(char* tile, int depth) {
    Units::copy_edge(tile, ceil_div(depth, int{kValuesInUnit}));
  }
};

}  // namespace torchlass::tile
