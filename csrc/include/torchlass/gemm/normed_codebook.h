// Decoding's format for weights in NF4 or FP4.
#pragma once

#include "torchlass/gemm/normed_weights.h"
#include "torchlass/pass/pack.h"

namespace torchlass::gemm {

template <class Element_>
class CodebookFormat : public PlainFormat {
  using P = NormedParams;
  using Codebook = pass::Codebook;

 public:
  using Element = Element_;
  static constexpr int kBits = 4;

  // Finds one row's scales. A source's first word holds the scale, and its second the outer scale.
  // The tag is 32 times the layer, plus the shift of a quantised scale in its word.
  class Scales {
   public:
    Scales() = default;
    TORCHLASS_DEVICE Scales(const P& params, P::Place place)
        : layer_(place.layer), first_(first_of(params, place)) {}

    TORCHLASS_DEVICE ScaleSource source(const P& params, unsigned k) const {
      const Codebook& weight = params.layers[layer_].codebook;
      const uint64_t block = (first_ + k) >> weight.block_bits;
      if (!weight.outer_scales)
        return {
            ScaleSource::around(static_cast<const float*>(weight.scales) + block), {}, 32 * layer_};
      const auto scale = ScaleSource::around(static_cast<const uint8_t*>(weight.scales) + block);
      return {scale, ScaleSource::around(weight.outer_scales + block / Codebook::kScalesInBlock),
              32 * layer_ + 8 * (scale.bytes - 1)};
    }

   private:
    uint32_t layer_;
    uint64_t first_;
  };

  // Each lane holds one level of the table, and a shuffle looks a code up. Both halves of a warp
  // hold all 16, so the bits above a code need no mask.
  TORCHLASS_DEVICE explicit CodebookFormat(const P& params)
      : PlainFormat(params),
        level_(params.layers[0].codebook.level(threadIdx.x % Codebook::kLevels)) {
    if (const int layer = threadIdx.x / kWarpSize; layer < params.count) {
      const Codebook& weight = params.layers[layer].codebook;
      if (!weight.outer_scales) return;
      arch::prefetch_l2(weight.scale_table + threadIdx.x % kWarpSize * 8);
      arch::prefetch_l2(weight.scale_offset.data);
    }
  }

  static int group_size(const P& params) {
    int bits = 30;
    for (int i = 0; i < params.count; ++i)
      bits = smaller(bits, params.layers[i].codebook.block_bits);
    return 1 << bits;
  }

  static TORCHLASS_DEVICE const Chunk* row(const P& params, P::Place place) {
    return reinterpret_cast<const Chunk*>(params.layers[place.layer].codebook.codes +
                                          first_of(params, place) / 2);
  }

  static TORCHLASS_DEVICE uint32_t scale(const P& params, uint32_t word, uint32_t outer,
                                         uint32_t tag) {
    // The bytes above a quantised scale have not been copied.
    const Codebook::StoredScale stored{word >> tag % 32, bit_cast<float>(outer)};
    return bit_cast<uint32_t>(params.layers[tag / 32].codebook.scale(stored));
  }

  TORCHLASS_DEVICE auto decoder(const P&, const Chunk& chunk, uint32_t scale) const {
    return [this, chunk, scale](int part) {
      pass::Floats values;
      TORCHLASS_UNROLL
      for (int i = 0; i < values.kSize; ++i)
        values[i] =
            __shfl_sync(~0u, level_, chunk.words[part] >> 4 * (i ^ 1)) * bit_cast<float>(scale);
      return pass::rounded<Element>(values);
    };
  }

 private:
  static TORCHLASS_DEVICE uint64_t first_of(const P& params, P::Place place) {
    return params.layers[place.layer].codebook.first + int64_t{place.col} * params.depth;
  }

  float level_;
};

}  // namespace torchlass::gemm
