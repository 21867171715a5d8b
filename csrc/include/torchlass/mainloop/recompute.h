// Computes again, with FMAs, the sums that came out infinite or NaN. A mainloop may then scale its
// operands into a range that extreme values overflow.
//
// Only those sums change, so no output depends on its neighbours. Every branch is taken by the
// whole warp, or the kernel would lose its uniform registers.
#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/core/array.h"

namespace torchlass::mainloop {

// Adds `a(k) * b(k)` from `begin` to `end`, `kStretch` at a time. It stops once every sum that is
// wanted is NaN, which keeps a run that has diverged quick.
template <int kStretch>
TORCHLASS_DEVICE float add_products(float sum, bool is_wanted, int begin, int end, auto a, auto b) {
  TORCHLASS_NO_UNROLL
  for (; begin < end && __any_sync(~0u, is_wanted && !isnan(sum)); begin += kStretch) {
    float stretch = 0;
    TORCHLASS_UNROLL
    for (int i = 0; i < kStretch; ++i) {
      const int k = smaller(begin + i, end - 1);
      const float next = fmaf(a(k), b(k), stretch);
      stretch = begin + i < end ? next : stretch;
    }
    sum += stretch;
  }
  return sum;
}

// `d` has a tile of `Map` for each stacked product, and `origin` is in its orientation. The two
// functions take a place in the output: `is_stored(at)`, and `product(part, at, is_wanted)`.
template <class Map, bool kTransposed, int kCount>
TORCHLASS_DEVICE void recompute_non_finite(Array<float, kCount>& d, Coord origin, auto is_stored,
                                           auto product) {
  // The cheapest test, at one instruction for two sums. It may raise a false alarm.
  float probes[2] = {};
  TORCHLASS_UNROLL
  for (int i = 0; i < kCount; i += 2) probes[i / 2 % 2] = fmaf(d[i], d[i + 1], probes[i / 2 % 2]);
  if (__all_sync(~0u, isfinite(probes[0] + probes[1]))) return;

  // Sums past an edge can hold anything, so look again at only those that are stored.
  constexpr int kEach = Map::Accumulators::kSize;
  const Coord first = origin + Map::coord(arch::lane_index(), 0);
  const auto place = [&](int i) {
    return (first + Map::coord(0, i % kEach)).transposed_if(kTransposed);
  };
  bool has_any = false;
  TORCHLASS_UNROLL
  for (int i = 0; i < kCount; ++i) has_any |= !isfinite(d[i]) & is_stored(place(i));
  if (!__any_sync(~0u, has_any)) return;

  // Registers have no run-time index, so they rotate past the first.
  TORCHLASS_NO_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const float old = d[0];
    const bool is_wanted = !isfinite(old) && is_stored(place(i));
    const float again = product(i / kEach, is_wanted ? place(i) : Coord{0, 0}, is_wanted);
    TORCHLASS_UNROLL
    for (int j = 1; j < kCount; ++j) d[j - 1] = d[j];
    d[kCount - 1] = is_wanted ? again : old;
  }
}

}  // namespace torchlass::mainloop
