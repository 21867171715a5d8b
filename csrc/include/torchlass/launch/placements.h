// Small matrices that are copied into others, or cut out of them, in one launch.
#pragma once

#include "torchlass/core/divisor.h"
#include "torchlass/core/shape.h"
#include "torchlass/launch/rows.h"

namespace torchlass::pass {

// to[row, col] = factor * from[row, col - shift], or zero where `from` has no such element.
// Neither needs any alignment.
struct Placement {
  // It has a stride for its columns too.
  Rows from;
  Coord extent;
  // It is contiguous, with `count` elements in rows of `cols`.
  Rows to;
  int count = 0;
  Divisor cols;
  int shift = 0;
  float factor = 1;
  // Whether the value is added to what `to` holds.
  bool adds = false;

  // Writes some elements of `to`, `step` apart. Their loads are all under way before any is used.
  template <int kCount>
  TORCHLASS_HOST_DEVICE void write(int first, int step) const {
    float values[kCount] = {};
    from.with_elements(0, [&]<class Element>(const Element* source) {
      Element loaded[kCount];
      TORCHLASS_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const auto [row, col] = cols.divide(first + i * step);
        const bool is_inside = row < extent.row && col >= shift && col - shift < extent.col;
        loaded[i] = is_inside ? source[from.offset(row, col - shift)] : Numeric<Element>::round(0);
      }
      TORCHLASS_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] = factor * to_float(loaded[i]);
    });
    to.with_elements(first, [&]<class Element>(Element* target) {
      Element held[kCount];
      TORCHLASS_UNROLL
      for (int i = 0; i < kCount; ++i)
        held[i] = adds && first + i * step < count ? target[i * step] : Numeric<Element>::round(0);
      TORCHLASS_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (first + i * step < count)
          target[i * step] = Numeric<Element>::round(values[i] + to_float(held[i]));
      }
    });
  }
};

// Enough for both matrices of three adapters. Unused ones have no elements.
using Placements = Array<Placement, 6>;

}  // namespace torchlass::pass
