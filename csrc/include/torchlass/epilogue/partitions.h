#pragma once

#include "torchlass/core/array.h"
#include "torchlass/core/numeric.h"
#include "torchlass/core/shape.h"

namespace torchlass::epilogue {

// One warp's accumulators in memory, for another warp that holds the same output tile and a
// different part of K. Both have the same fragment map, so the values stay in register order.
template <class Accumulators>
struct PartialSums {
  static constexpr int kQuads = Accumulators::kSize / 4;

  float4 quads[kQuads][kWarpSize];

  static TORCHLASS_HOST_DEVICE float4 quad(const Accumulators& d, int i) {
    return {d[4 * i], d[4 * i + 1], d[4 * i + 2], d[4 * i + 3]};
  }

  TORCHLASS_HOST_DEVICE void deposit(const Accumulators& d, int lane) {
    TORCHLASS_UNROLL
    for (int i = 0; i < kQuads; ++i) quads[i][lane] = quad(d, i);
  }

  static TORCHLASS_HOST_DEVICE void add(Accumulators& d, int i, float4 sums) {
    d[4 * i] += sums.x, d[4 * i + 1] += sums.y, d[4 * i + 2] += sums.z, d[4 * i + 3] += sums.w;
  }

  TORCHLASS_HOST_DEVICE void add_to(Accumulators& d, int lane) const {
    TORCHLASS_UNROLL
    for (int i = 0; i < kQuads; ++i) add(d, i, quads[i][lane]);
  }
};

}  // namespace torchlass::epilogue
