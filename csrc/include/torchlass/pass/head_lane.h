// A team of neighbouring lanes holds one head of attention. Each lane has one pack of it, and gets
// the others' values by shuffles, so all lanes of a warp make the same calls.
#pragma once

#include <bit>

#include "torchlass/arch/thread.h"
#include "torchlass/pass/pack.h"

namespace torchlass::pass {

inline int lanes_of_head(int width) { return std::bit_ceil(unsigned(width) / kPackWidth); }

class HeadLane {
 protected:
  // The sine is negative for the first of each pair.
  struct Coefficients {
    Floats cos, sin, factors;
  };

  TORCHLASS_DEVICE HeadLane(const Rotation& rotation, int lanes)
      : rotation_(rotation),
        lanes_(lanes),
        col_((threadIdx.x & lanes - 1) * kPackWidth),
        partner_lane_((threadIdx.x + (rotation.partner_of(col_) - col_) / kPackWidth) % kWarpSize) {
  }

  TORCHLASS_DEVICE bool rotates() const { return col_ < rotation_.rotated; }

  TORCHLASS_DEVICE Coefficients coefficients(const Rows& weight, int batch, int position,
                                             bool is_inside) const {
    const Rows &cos = rotation_.cos, &sin = rotation_.sin;
    AnyPack packs[3];
    packs[0].load(cos, cos.offset(batch, position) + col_, is_inside && rotates());
    packs[1].load(sin, sin.offset(batch, position) + col_, is_inside && rotates());
    packs[2].load(weight, col_, is_inside);
    Coefficients found{packs[0].widen(cos), packs[1].widen(sin),
                       factors_of(packs[2].widen(weight), weight, rotation_.weight_offset)};
    const float of_halves = 2 * col_ < rotation_.rotated ? -1 : 1;
    const float signs[] = {rotation_.interleaved ? -1 : of_halves,
                           rotation_.interleaved ? 1 : of_halves};
    TORCHLASS_UNROLL
    for (int i = 0; i < kPackWidth; ++i) found.sin[i] *= signs[i % 2];
    return found;
  }

  // Applies the head's RMSNorm, if it has a weight, and then the rotation.
  TORCHLASS_DEVICE Floats rotated(Floats x, const Rows& weight, const Coefficients& by) const {
    if (weight) {
      const float scale = rsqrtf(mean(dot(x, x)) + rotation_.epsilon);
      TORCHLASS_UNROLL
      for (int i = 0; i < kPackWidth; ++i) x[i] *= scale * by.factors[i];
    }
    const Floats partners = paired(x);
    TORCHLASS_UNROLL
    for (int i = 0; i < kPackWidth && rotates(); ++i)
      x[i] = fmaf(x[i], by.cos[i], partners[i] * by.sin[i]);
    return x;
  }

  // The value that each of these is paired with.
  TORCHLASS_DEVICE Floats paired(const Floats& values) const {
    Floats found;
    if (rotation_.interleaved) {
      TORCHLASS_UNROLL
      for (int i = 0; i < kPackWidth; ++i) found[i] = values[i ^ 1];
    } else {
      TORCHLASS_UNROLL
      for (int i = 0; i < kPackWidth; ++i) found[i] = __shfl_sync(~0u, values[i], partner_lane_);
    }
    return found;
  }

  static TORCHLASS_DEVICE float dot(const Floats& a, const Floats& b) {
    float sum = 0;
    TORCHLASS_UNROLL
    for (int i = 0; i < kPackWidth; ++i) sum = fmaf(a[i], b[i], sum);
    return sum;
  }

  // Over the head, given each lane's part.
  TORCHLASS_DEVICE float sum(float part) const {
    TORCHLASS_UNROLL
    for (int bit = 1; bit < kWarpSize; bit *= 2) {
      const float other = __shfl_xor_sync(~0u, part, bit);
      if (bit < lanes_) part += other;
    }
    return part;
  }

  TORCHLASS_DEVICE float mean(float part) const { return __fdividef(sum(part), rotation_.width); }

  const Rotation& rotation_;
  int lanes_, col_, partner_lane_;
};

}  // namespace torchlass::pass
