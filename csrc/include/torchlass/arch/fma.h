#pragma once

#include "torchlass/core/shape.h"

namespace torchlass::arch {

// Plain multiply-adds in a tensor-core instruction's place. A lane reads four of K at a time.
struct Fma {
  using WarpShape = Shape<16, 8, 4>;

  // The tensor-core lane whose accumulators this one holds. A 16-byte shared load is twice as fast
  // if lanes one apart, or else two apart, read the same address. So bit 0 must pick only the
  // column, and bit 1 only the row.
  static TORCHLASS_HOST_DEVICE constexpr unsigned place_of(unsigned lane) {
    return (lane & ~6u) | (lane & 2) << 1 | (lane & 4) >> 1;
  }

  static TORCHLASS_HOST_DEVICE void mma(float& d, float4 a, float4 b) {
    d = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, d))));
  }
};

}  // namespace torchlass::arch
