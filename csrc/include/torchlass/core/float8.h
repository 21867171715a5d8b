// The two 8-bit floats, and the scales that bring a block of values into their range.
#pragma once

#include <cmath>

#include "torchlass/core/numeric.h"

namespace torchlass {

// It has no infinity, and its largest value is 448.
struct e4m3 {
  uint8_t bits;
};

// The upper byte of a float16.
struct e5m2 {
  uint8_t bits;
};

// A scale serves this many values along K, in one row or in as many rows.
inline constexpr int kScaleBlock = 128;

template <>
struct Numeric<e5m2> {
  static float widen(e5m2 x) { return to_float(bit_cast<float16>(uint16_t(x.bits << 8))); }
};

template <>
struct Numeric<e4m3> {
  static constexpr float kLargest = 448;

  static TORCHLASS_HOST_DEVICE float widen(e4m3 x) {
    if ((x.bits & 0x7f) == 0x7f) return NAN;
    return 256 * to_float(bit_cast<float16>(uint16_t((x.bits & 0x80) << 8 | (x.bits & 0x7f) << 7)));
  }

  // Whether any byte of the words is a NaN. Adding one flips a byte's top bit only if it is a NaN.
  template <class Words>
  static TORCHLASS_HOST_DEVICE bool has_nan(const Words& words) {
    uint32_t changes = 0;
    TORCHLASS_UNROLL
    for (int i = 0; i < int(sizeof(Words) / 4); ++i) changes |= (words[i] + 0x01010101) ^ words[i];
    return changes & 0x80808080;
  }

  // To nearest even. What is too large becomes the largest.
  static e4m3 round(float x) {
    if (std::isnan(x)) return {0x7f};
    const float size = std::fmin(std::fabs(x), kLargest);
    const int exponent = std::ilogb(std::fmax(size, 0x1p-6f));
    const int eighths = std::nearbyint(std::ldexp(size, 3 - exponent));
    return {uint8_t(std::signbit(x) << 7 | (8 * (exponent + 6) + eighths))};
  }
};

// The least power of two that brings `largest` into e4m3's range, so scaling itself rounds nothing.
// A block of zeros gets a tiny one. An infinity gets an infinite one, which taints its products.
struct BlockScale {
  float value, inverse;

  TORCHLASS_HOST_DEVICE explicit BlockScale(float largest) {
    const float least = fmaxf(largest * (1 / Numeric<e4m3>::kLargest), 0x1p-120f);
    const uint32_t exponent = (bit_cast<uint32_t>(least) + 0x7fffff) & 0x7f800000;
    value = bit_cast<float>(exponent), inverse = bit_cast<float>(0x7f000000 - exponent);
  }
};

}  // namespace torchlass
