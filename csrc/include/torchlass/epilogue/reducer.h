#pragma once

#include "torchlass/epilogue/op.h"
#include "torchlass/epilogue/window.h"

namespace torchlass::epilogue {

// Reduces one strip of a warp's results, and writes that part's own row of a workspace. A later
// pass combines the parts in a fixed order, so there are no atomics.
template <class Op, class Map, bool kTransposed, class Window = WholeOutput>
class Reducer {
  using Reductions = typename Op::Reductions;

 public:
  // The rows and columns of the output that one part covers.
  static constexpr Coord kSpan = Coord{Map::kStripRows, Map::kCols}.transposed_if(kTransposed);

  // `origin` is the strip's, in the accumulators' orientation.
  TORCHLASS_HOST_DEVICE Reducer(const Tensors<Op>& tensors, int batch, Coord origin, int lane)
      : tensors_(tensors), batch_(batch), origin_(origin), own_(Map::coord(lane, 0)) {
    Reductions::for_each(
        [&]<class R, int kIndex>() { rows_[kIndex] = {R::kIdentity, R::kIdentity}; });
  }

  // Whether a warp's tile has nothing past the edge along which it is reduced.
  static TORCHLASS_HOST_DEVICE bool is_inside(const Tensors<Op>& tensors, Coord origin) {
    constexpr Coord kSize{(Map::kStrips - 1) * Map::kStripDelta + Map::kStripRows, Map::kCols};
    const Coord end = (origin + kSize).transposed_if(kTransposed);
    bool found = true;
    Reductions::for_each([&]<class R, int>() {
      found &= R::kOfRows ? end.col <= tensors.extent.col : end.row <= tensors.extent.row;
    });
    return found;
  }

  template <bool kIsInside = false>
  TORCHLASS_HOST_DEVICE void add(const Place<4>& place,
                                 const typename Op::template Results<4>& results) {
    Reductions::for_each([&]<class R, int kIndex>() {
      // A select, since what lies past an edge may be NaN. `write` sees to the other edge.
      const auto value = [&](int i) {
        const bool counts = R::kOfRows ? place.at[i].col < tensors_.extent.col
                                       : place.at[i].row < tensors_.extent.row;
        return kIsInside || counts ? results[Op::Stores::kSize + kIndex][i] : R::kIdentity;
      };
      TORCHLASS_UNROLL
      for (int half = 0; half < 2; ++half) {
        if constexpr (R::kOfRows != kTransposed) {
          float& row = rows_[kIndex][half];
          row = R::combine(row, R::combine(value(2 * half), value(2 * half + 1)));
        } else {
          const float column =
              over_lanes<R>(R::combine(value(half), value(half + 2)), 4, kWarpSize);
          const int col = place.at[half].transposed_if(kTransposed).col;
          if (own_.row == 0)
            write<R>(kIndex, {origin_.row, col}, origin_.row / Map::kStripRows, column);
        }
      }
    });
  }

  TORCHLASS_HOST_DEVICE void finish() const {
    Reductions::for_each([&]<class R, int kIndex>() {
      TORCHLASS_UNROLL
      for (int half = 0; R::kOfRows != kTransposed && half < 2; ++half) {
        const float row = over_lanes<R>(rows_[kIndex][half], 1, 4);
        const Coord at = origin_ + Coord{own_.row + 8 * half, 0};
        if (own_.col == 0) write<R>(kIndex, at, origin_.col / Map::kCols, row);
      }
    });
  }

 private:
  template <class R>
  static TORCHLASS_HOST_DEVICE float over_lanes(float value, int first_bit, int end_bit) {
#ifdef __CUDA_ARCH__
    TORCHLASS_UNROLL
    for (int bit = first_bit; bit < end_bit; bit *= 2)
      value = R::combine(value, __shfl_xor_sync(~0u, value, Map::place_of(bit)));
#endif
    return value;
  }

  template <class R>
  TORCHLASS_HOST_DEVICE void write(int index, Coord at, int64_t part, float value) const {
    at = at.transposed_if(kTransposed);
    float* const parts = tensors_.reductions[index];
    if (!parts || !tensors_.contains(at) || !Window::holds(batch_, at.row)) return;
    parts[R::kOfRows ? part * tensors_.extent.row + at.row : part * tensors_.extent.col + at.col] =
        value;
  }

  const Tensors<Op>& tensors_;
  int batch_;
  Coord origin_, own_;
  Array<Array<float, 2>, Reductions::kSize> rows_;
};

// The fragment whose registers begin at `reg`, of the accumulators that start at `origin`.
template <class Map, bool kTransposed>
TORCHLASS_HOST_DEVICE Place<4> place_of_fragment(int batch, Coord origin, int lane, int reg) {
  Place<4> place{batch};
  const Coord first = origin + Map::coord(lane, 0) + Map::coord(0, reg);
  TORCHLASS_UNROLL
  for (int i = 0; i < 4; ++i) place.at[i] = (first + Map::coord(0, i)).transposed_if(kTransposed);
  return place;
}

}  // namespace torchlass::epilogue
