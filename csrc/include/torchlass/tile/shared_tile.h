#pragma once

#include "torchlass/core/shape.h"
#include "torchlass/core/swizzle.h"

namespace torchlass::tile {

// The layout of a tile in shared memory. Columns are contiguous, and are cut into boxes one swizzle
// wide that lie back to back. Iterators, tensor maps and wgmma descriptors all derive from this.
template <class Element, int Rows, int Cols>
struct SharedTile {
  static constexpr int kRows = Rows, kCols = Cols;
  static constexpr int kElementBytes = sizeof(Element);
  using Swizzle = torchlass::Swizzle<power_of_two_factor(kCols* kElementBytes, 128)>;
  static constexpr int kBoxCols = Swizzle::kBytes / kElementBytes;
  static constexpr int kBoxes = kCols / kBoxCols;
  static constexpr int kBoxBytes = kRows * Swizzle::kBytes;
  static constexpr int kBytes = kBoxes * kBoxBytes;
  static_assert(kBoxBytes % Swizzle::kPeriod == 0);

  static TORCHLASS_HOST_DEVICE constexpr int offset(Coord at) {
    const unsigned row = at.row, col = at.col;
    return col / kBoxCols * kBoxBytes +
           Swizzle::apply(row * Swizzle::kBytes + col % kBoxCols * kElementBytes);
  }
};

// A GEMM operand's tile of `Extent` (M or N) by `Depth` (K), stored the way it lies in global
// memory.
template <class Element_, int Extent, int Depth, Major kMajorOfTile>
struct OperandTile : SharedTile<Element_, kMajorOfTile == Major::kK ? Extent : Depth,
                                kMajorOfTile == Major::kK ? Depth : Extent> {
  using Element = Element_;
  static constexpr Major kMajor = kMajorOfTile;
  static constexpr bool kTransposed = kMajor == Major::kMN;

  static TORCHLASS_HOST_DEVICE constexpr Coord stored_at(int mn, int k) {
    return Coord{mn, k}.transposed_if(kTransposed);
  }
};

}  // namespace torchlass::tile
