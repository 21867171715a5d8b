// Decodes NF4 and FP4 in registers, and writes such a weight out for the plain kernels.
#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/launch/codebook.h"
#include "torchlass/pass/pack.h"

namespace torchlass::pass {

// The table lies in shared memory with a bank for each level, so any 32 look-ups take one access.
class Levels {
 public:
  // A barrier has to follow.
  static TORCHLASS_DEVICE void fill(const Codebook& weight) {
    if (threadIdx.x < Codebook::kLevels) table()[threadIdx.x] = weight.level(threadIdx.x);
  }

  // The eight values of a word of codes.
  static TORCHLASS_DEVICE Floats decode(uint32_t codes, float scale) {
    Floats values;
    TORCHLASS_UNROLL
    for (int i = 0; i < kPackWidth; ++i) values[i] = table()[codes >> 4 * (i ^ 1) & 15] * scale;
    return values;
  }

 private:
  static TORCHLASS_DEVICE float* table() {
    __shared__ float levels[Codebook::kLevels];
    return levels;
  }
};

struct CodebookDecoderParams : CodebookDecoding {
  static constexpr int kThreads = 256, kInFlight = 4;
  static constexpr int kValuesPerBlock = kThreads * kInFlight * kPackWidth;
};

static __global__ void __launch_bounds__(CodebookDecoderParams::kThreads)
    decode_codebook(const __grid_constant__ CodebookDecoderParams params) {
  using P = CodebookDecoderParams;
  const Codebook& weight = params.weight;
  Levels::fill(weight);
  __syncthreads();
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();

  const int64_t start = int64_t{blockIdx.x} * P::kValuesPerBlock;
  const int count = smaller<int64_t>(params.count - start, P::kValuesPerBlock);
  // Values that come in whole words.
  const int packed = weight.first % kPackWidth ? 0 : count - count % kPackWidth;
  const auto each_word = [&](auto body) {
    TORCHLASS_UNROLL
    for (int i = 0; i < P::kInFlight; ++i) {
      const int at = (i * P::kThreads + threadIdx.x) * kPackWidth;
      if (at < packed) body(i, start + at);
    }
  };
  uint32_t words[P::kInFlight]{};
  Codebook::StoredScale scales[P::kInFlight]{};
  each_word([&](int i, int64_t at) {
    words[i] = *reinterpret_cast<const uint32_t*>(weight.codes + (weight.first + at) / 2);
    scales[i] = weight.stored_scale(weight.first + at);
  });
  each_word([&](int i, int64_t at) {
    AnyPack::write(params.output, at, Levels::decode(words[i], weight.scale(scales[i])));
  });
  TORCHLASS_NO_UNROLL
  for (int at = packed + threadIdx.x; at < count; at += P::kThreads)
    params.output.set_element(start + at, weight.value(weight.first + start + at));
}

}  // namespace torchlass::pass
