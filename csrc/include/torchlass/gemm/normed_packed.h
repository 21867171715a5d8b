// Decoding's format for weights in int4, int8 or e4m3.
#pragma once

#include "torchlass/gemm/normed_weights.h"
#include "torchlass/warp/pair_decoder.h"

namespace torchlass::gemm {

template <class Element_, int kValueBits>
class PackedFormat {
  using P = NormedParams;
  using Decoder = warp::PairDecoder<Element_>;

 public:
  using Element = Element_;
  static constexpr int kBits = kValueBits;

  // Finds one row's scales. A source's first word holds the scale, and its second the zero point.
  // The tag has the zero point's shift in its word, and above that kIsUpper and kIsCentred.
  class Scales {
   public:
    Scales() = default;
    TORCHLASS_DEVICE Scales(const P& params, P::Place place) {
      const Packing& packing = params.layers[place.layer].packing;
      const unsigned row = place.col, groups = packing.scales.stride.row;
      scales_ = static_cast<const uint16_t*>(packing.scales.data) + row * groups;
      zero_points_ = packing.zero_points.data + row / (32 / kBits) * groups;
      tag_ = packing.zero_points ? row * kBits % 32 : kIsCentred;
    }

    TORCHLASS_DEVICE ScaleSource source(const P& params, unsigned k) const {
      const unsigned group = k >> params.layers[0].packing.group_bits;
      const ScaleSource::Word scale = ScaleSource::around(scales_ + group);
      return {scale,
              {zero_points_ + group, tag_ == kIsCentred ? 0 : 4},
              tag_ | (scale.bytes == 4 ? kIsUpper : 0)};
    }

   private:
    const uint16_t* scales_;
    const uint32_t* zero_points_;
    uint32_t tag_;
  };

  TORCHLASS_DEVICE explicit PackedFormat(const P& params)
      : decoder_(kBits == 4 ? Packing::kInt4 : params.layers[0].packing.format) {}

  static int group_size(const P& params) { return 1 << params.layers[0].packing.group_bits; }

  static TORCHLASS_DEVICE const Chunk* row(const P& params, P::Place place) {
    return WideFormat::row(params, place);
  }

  // Returns the scale in the upper half, and the zero point in the lower.
  static TORCHLASS_DEVICE uint32_t scale(const P& params, uint32_t scales, uint32_t zero_points,
                                         uint32_t tag) {
    const uint32_t middle = is_float(params) ? 0 : 1 << (kBits - 1);
    const uint32_t zero = tag & kIsCentred ? middle : zero_points >> tag % 32 & (1 << kBits) - 1;
    return arch::permute(zero, scales, tag & kIsUpper ? 0x7610 : 0x5410);
  }

  TORCHLASS_DEVICE auto decoder(const P& params, const Chunk& chunk, uint32_t scale) const {
    // A NaN spoils its row's sum, so it may as well spoil its chunk's scale.
    if (is_float(params) && Numeric<e4m3>::has_nan(chunk.words)) scale = 0xffff0000;
    return [this, chunk, group = decoder_.group(scale)](int part) {
      if constexpr (kBits == 4) {
        return decoder_.decode_word(chunk.words[part], group);
      } else {
        Chunk values;
        TORCHLASS_UNROLL
        for (int i = 0; i < 4; ++i) {
          values.words[i] = decoder_.template decode<8>(chunk.words[2 * part],
                                                        chunk.words[2 * part + 1], i, group);
        }
        return values;
      }
    };
  }

  static constexpr TORCHLASS_DEVICE int neighbour_at(int place) {
    return kBits == 4 ? Decoder::neighbour_at(place) : place;
  }

  // Computes a sum again if it is not finite, since bfloat16's largest scales overflow the decoder.
  // `input` takes a place among the decoded values.
  static TORCHLASS_DEVICE float mend(float sum, const P& params, P::Place place, auto input) {
    if (!std::is_same_v<Element, bfloat16> || isfinite(sum)) return sum;
    const Packing& packing = params.layers[place.layer].packing;
    const auto* const bytes = reinterpret_cast<const uint8_t*>(row(params, place));
    sum = 0;
    TORCHLASS_NO_UNROLL
    for (int at = 0; at < params.depth && !isnan(sum); ++at) {
      const int k = at - at % Chunk::kElements + neighbour_at(at % Chunk::kElements);
      sum = fmaf(input(at), packing.value<Element>(bytes, 0, {place.col, k}), sum);
    }
    return sum;
  }

 private:
  // Whether a scale is its word's upper half, and whether the zero points are left out.
  static constexpr uint32_t kIsUpper = 32, kIsCentred = 64;

  static TORCHLASS_DEVICE bool is_float(const P& params) {
    return kBits == 8 && params.layers[0].packing.format == Packing::kE4m3;
  }

  Decoder decoder_;
};

}  // namespace torchlass::gemm
