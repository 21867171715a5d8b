// Turns two neighbours of a packed weight into a register of wgmma's A, in four instructions.
//
// A permute puts each value's byte in its own half, and a mask leaves the value in the mantissa. As
// a number that is linear in the value, so one multiply-add gives value - zero point, exactly.
// bfloat16 has room for eight such bits only among its subnormals, which the hardware takes at
// speed. The scale then rounds once, as it does in the weight's definition.
//
// Callers see to two things. e4m3's NaN decodes as 480, and in bfloat16 a scale of 2**122 or more
// gives values that are not finite.
#pragma once

#include "torchlass/arch/pairs.h"
#include "torchlass/core/chunk.h"
#include "torchlass/core/packing.h"

namespace torchlass::warp {

template <class Element>
class PairDecoder {
  static constexpr bool kIsBrain = std::is_same_v<Element, bfloat16>;
  // 1024 in float16, whose last place is one.
  static constexpr uint32_t kExponent = kIsBrain ? 0 : 0x64006400;

 public:
  // What a group's values have in common.
  struct Group {
    uint32_t offset, scale;
  };

  PairDecoder() = default;
  TORCHLASS_HOST_DEVICE explicit PairDecoder(Packing::Format format) {
    const auto pair = [](float low, float high) { return Numeric<Element>::pack(low, high); };
    // No bfloat16 is 2**133, so the scale makes up the rest.
    const float unit = kIsBrain ? 0x1p127f : 1, rest = kIsBrain ? 64 : 1;
    if (format == Packing::kE4m3) {
      const float bias = kIsBrain ? 0x1p120f : 0x1p8f;
      shift_ = kIsBrain ? 1 << 4 : 1 << 7, mask_ = kIsBrain ? 0x87f087f0 : 0xbf80bf80;
      exponent_ = ones_ = 0, unit_ = pair(bias, bias), rest_ = pair(1, 1);
    } else {
      // A byte's upper half stays where it is, and so counts sixteen times.
      const bool is_narrow = format == Packing::kInt4;
      shift_ = 1, mask_ = is_narrow ? 0x00f0000f : 0x00ff00ff, exponent_ = kExponent;
      ones_ = is_narrow ? 0x00100001 : 0x00010001;
      unit_ = pair(unit, is_narrow ? unit / 16 : unit), rest_ = pair(rest, rest);
    }
  }

  // `both` has the zero point in its lower half, and the scale in its upper.
  TORCHLASS_DEVICE Group group(uint32_t both) const {
    return {arch::multiply_pairs<Element>((both & 0xff) * ones_ | exponent_, unit_ ^ 0x80008000),
            arch::multiply_pairs<Element>(arch::permute(both, 0, 0x3232), rest_)};
  }

  // Of eight values, the pair that a lane gives to the tensor cores. With 8 bits they take both
  // words, and a sign fills the rest of each half.
  template <int kBits>
  TORCHLASS_DEVICE uint32_t decode(uint32_t first, uint32_t second, int in_quad, Group of) const {
    const uint32_t bits =
        kBits == 4
            ? arch::permute(first, 0, 0x0101 * in_quad) & 0x00f0000f | kExponent
            : arch::permute(first, second, 0x9180 + 0x2222 * in_quad) * shift_ & mask_ | exponent_;
    return scaled(bits, unit_, of);
  }

  // All eight values of a word of int4. In the order of `neighbour_at`, they need no permutes.
  TORCHLASS_DEVICE Chunk decode_word(uint32_t word, Group of) const {
    const auto swapped = [](uint32_t pair) { return arch::permute(pair, 0, 0x1032); };
    // In bfloat16, both halves have the same offset.
    const Group other{kIsBrain ? of.offset : swapped(of.offset), of.scale};
    Chunk values;
    TORCHLASS_UNROLL
    for (int i = 0; i < 4; i += 2, word >>= 8) {
      values.words[i] = scaled(word & 0x00f0000f | kExponent, unit_, of);
      values.words[i + 1] = scaled(word & 0x000f00f0 | kExponent, swapped(unit_), other);
    }
    return values;
  }

  static constexpr TORCHLASS_HOST_DEVICE int neighbour_at(int place) {
    return place % 2 ? 4 + (place / 2 ^ 1) : place / 2;
  }

 private:
  static TORCHLASS_DEVICE uint32_t scaled(uint32_t bits, uint32_t unit, Group of) {
    return arch::multiply_pairs<Element>(arch::fma_pairs<Element>(bits, unit, of.offset), of.scale);
  }

  uint32_t shift_, mask_, exponent_, ones_, unit_, rest_;
};

// The same for bfloat16 and integers with no zero points, in three instructions. The middle of
// the range is a power of two, so its product with the scale is exact, and one multiply-add does it
// all. The results are `kShortfall` times too small. They are exact for scales from 2**-112 to
// under 2**9, and not finite above that. A larger shortfall would cost small sums their bits.
template <int kBits>
struct CentredPairs {
  static constexpr float kShortfall = 0x1p14f;
  // The bits of 2**-112.
  static constexpr uint32_t kLeastScale = 15 << 7;
  uint32_t unit, offset;

  TORCHLASS_DEVICE explicit CentredPairs(uint32_t scale) {
    const auto times = [both = arch::permute(scale, 0, 0x1010)](float low, float high) {
      return arch::multiply_pairs<bfloat16>(
          both, bit_cast<uint32_t>(low) >> 16 | bit_cast<uint32_t>(high));
    };
    constexpr float kUnit = 0x1p133 / kShortfall, kMiddle = -(1 << (kBits - 1)) / kShortfall;
    unit = times(kUnit, kBits == 4 ? kUnit / 16 : kUnit), offset = times(kMiddle, kMiddle);
  }

  TORCHLASS_DEVICE uint32_t decode(uint32_t first, uint32_t second, int in_quad) const {
    const uint32_t bits =
        kBits == 4 ? arch::permute(first, 0, 0x0101 * in_quad) & 0x00f0000f
                   : arch::permute(first, second, 0x1100 + 0x2222 * in_quad) & 0x00ff00ff;
    return arch::fma_pairs<bfloat16>(bits, unit, offset);
  }
};

}  // namespace torchlass::warp
