#pragma once

#include "torchlass/core/shape.h"

namespace torchlass::arch {

// Plain multiply-adds in a tensor-core instruction's place. Each lane holds the same accumulators,
// and reads four of K at a time.
struct Fma {
  using WarpShape = Shape<16, 8, 4>;

  static TORCHLASS_HOST_DEVICE void mma(float& d, float4 a, float4 b) {
    d = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, d))));
  }
};

}  // namespace torchlass::arch
