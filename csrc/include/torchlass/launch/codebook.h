// Rows of a weight in NF4 or FP4, as the bitsandbytes library stores it.
#pragma once

#include "torchlass/launch/rows.h"

namespace torchlass::pass {

// A value is a code of 4 bits, the high half of a byte first. It stands for its level in the table
// times its block's scale. Blocks run on from one row into the next.
struct Codebook {
  static constexpr int kLevels = 16, kScalesInBlock = 256;
  enum Table { kFp4, kNf4 } table;
  // A block has 2**block_bits values, and at least 32.
  int block_bits;
  // The whole weight's codes, from its first row on. They start on 16 bytes.
  const uint8_t* codes = nullptr;
  // The index of the first value that is wanted.
  int64_t first;
  // Floats. If there are outer scales, they are bytes instead, each of which stands for
  // scale_table[byte] * outer scale + scale_offset.
  const void* scales;
  const float *outer_scales, *scale_table;
  Rows scale_offset;

  // A block's scale is loaded apart from its decoding, so that the loads can be under way early.
  struct StoredScale {
    uint32_t word;
    float outer;
  };

  TORCHLASS_HOST_DEVICE StoredScale stored_scale(int64_t index) const {
    const int64_t block = index >> block_bits;
    if (!outer_scales) return {static_cast<const uint32_t*>(scales)[block]};
    return {static_cast<const uint8_t*>(scales)[block], outer_scales[block / kScalesInBlock]};
  }

  TORCHLASS_HOST_DEVICE float scale(StoredScale stored) const {
    if (!outer_scales) return bit_cast<float>(stored.word);
    // The library rounds this product, so it must not become part of an FMA.
#ifdef __CUDA_ARCH__
    const float product = __fmul_rn(scale_table[stored.word], stored.outer);
#else
    const volatile float product = scale_table[stored.word] * stored.outer;
#endif
    return product + scale_offset.element(0);
  }

  TORCHLASS_HOST_DEVICE float level(int code) const {
    constexpr float kFloats[] = {0, 1.f / 192, 2.f / 3, 1, 1.f / 3, 0.5f, 1.f / 6, 0.25f};
    // Quantiles of the normal distribution, from the QLoRA paper (arXiv 2305.14314).
    constexpr float kQuantiles[] = {-1,
                                    -0.696192801f,
                                    -0.525073051f,
                                    -0.394917488f,
                                    -0.284441382f,
                                    -0.18477343f,
                                    -0.0910500363f,
                                    0,
                                    0.0795802996f,
                                    0.160930201f,
                                    0.246112302f,
                                    0.337915242f,
                                    0.440709829f,
                                    0.562617004f,
                                    0.722956836f,
                                    1};
    // An index that is not a constant would put both arrays on a thread's stack.
    float found = 0;
    TORCHLASS_UNROLL
    for (int i = 0; i < kLevels; ++i) {
      if (i == code) found = table == kNf4 ? kQuantiles[i] : i < 8 ? kFloats[i] : -kFloats[i % 8];
    }
    return found;
  }

  // One value of the weight, not yet rounded to 16 bits.
  TORCHLASS_HOST_DEVICE float value(int64_t index) const {
    return level(codes[index / 2] >> (index % 2 ? 0 : 4) & 15) * scale(stored_scale(index));
  }
};

// `output` is contiguous, and gets `count` values.
struct CodebookDecoding {
  Codebook weight;
  int64_t count;
  Rows output;
};

}  // namespace torchlass::pass
