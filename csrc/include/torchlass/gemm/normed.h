// Decoding's RMSNorm, the layers after it, and their rotation or gate, as one launch.
//
// The norm's factor is one number for each row, so it waits for the totals.
#pragma once

#include "torchlass/gemm/few_rows.h"
#include "torchlass/gemm/normed_weights.h"
#include "torchlass/pass/block_sum.h"

namespace torchlass::gemm {

// Writes the input times the norm's weight, padded with zeros. Returns this warp's sum of squares.
template <class Stream, class Element = typename Stream::Element>
TORCHLASS_DEVICE float weigh_row(const NormedParams& params, int row, Chunk* to) {
  constexpr int kAtOnce = 4, kThreads = NormedParams::kThreads;
  const int chunks = params.steps * Stream::kStep / Chunk::kElements;
  float squares = 0;
  TORCHLASS_NO_UNROLL
  for (int first = threadIdx.x; first < chunks; first += kAtOnce * kThreads) {
    pass::Pack<Element> inputs[kAtOnce], weights[kAtOnce];
    TORCHLASS_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const int k = (first + i * kThreads) * Chunk::kElements;
      inputs[i].load(params.input, params.input.offset(row) + k, k < params.depth);
      weights[i].load(params.norm_weight, k, k < params.depth);
    }
    TORCHLASS_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads >= chunks) break;
      const pass::Floats x = inputs[i].widen(params.input);
      const pass::Floats factors = pass::factors_of(weights[i].widen(params.norm_weight),
                                                    params.norm_weight, params.weight_offset);
      Chunk weighted;
      TORCHLASS_UNROLL
      for (int j = 0; j < Chunk::kElements; j += 2) {
        squares = fmaf(x[j], x[j], fmaf(x[j + 1], x[j + 1], squares));
        weighted.words[j / 2] =
            Numeric<Element>::pack(x[j] * factors[j], x[j + 1] * factors[j + 1]);
      }
      to[Stream::slot_of(first + i * kThreads)] = weighted;
    }
  }
  return pass::warp_sum<1>({squares})[0];
}

// Decoding's Weights. A block keeps the whole input in shared memory, after its stream's ring.
template <NormedStream Stream>
class NormedWeights {
 public:
  using Params = NormedParams;
  using Sums = PartSums<kMaxNormedRows, Params::kPairs, 2, Params::kWarps>;
  static constexpr int kThreads = Params::kThreads, kBlocksPerSm = 2;
  static constexpr bool kIsPersistent = true;

  TORCHLASS_DEVICE explicit NormedWeights(const Params& params) : stream_(params, ring()) {
    stream_.prefetch();
    if (blockIdx.x == 0 && params.norm_weight && threadIdx.x * 32 < params.depth)
      arch::prefetch_l2(params.norm_weight.at(threadIdx.x * 32));
  }

  TORCHLASS_DEVICE void start(const Params& params) {
    stream_.start();
    TORCHLASS_NO_UNROLL
    for (int row = 0; row < params.rows; ++row) {
      const float sum = weigh_row<Stream>(params, row, input(params, row));
      if (threadIdx.x % kWarpSize == 0) squares(threadIdx.x / kWarpSize, row) = sum;
    }
    __syncthreads();
    // A lane past the last row repeats that one, into sums that are never written.
    own_input_ = input(params, smaller<int>(threadIdx.x % kWarpSize / 4, params.rows - 1));
  }

  TORCHLASS_DEVICE void multiply(const Params& params, int, Sums& parts) {
    WarpSums<typename Stream::Element> sums;
    TORCHLASS_NO_UNROLL
    for (int step = 0; step < params.steps; ++step) stream_.multiply(sums, own_input_, step);
    sums.put(parts, threadIdx.x);
  }

  TORCHLASS_DEVICE void correct(const Params& params, const Params::Target& target,
                                Sums::Totals& totals) const {
    float sum = 0;
    TORCHLASS_UNROLL
    for (int warp = 0; warp < Params::kWarps; ++warp) sum += squares(warp, target.row);
    const float scale = params.has_norm ? rsqrtf(sum / params.depth + params.epsilon) : 1;
    const Params::Places places = params.places(target.layer, target.pair);
    TORCHLASS_UNROLL
    for (int i = 0; i < 2; ++i)
      totals[i] = Stream::mend(totals[i], params, places[i], input(params, target.row)) * scale;
  }

 private:
  static TORCHLASS_DEVICE Chunk* ring() {
    extern __shared__ Chunk chunks[];
    return chunks;
  }

  static TORCHLASS_DEVICE float& squares(int warp, int row) {
    __shared__ float of_warps[Params::kWarps][kMaxNormedRows];
    return of_warps[warp][row];
  }

  static TORCHLASS_DEVICE Chunk* input(const Params& params, int row) {
    return ring() + Stream::kRingBytes / Chunk::kBytes + row * params.row_stride;
  }

  Stream stream_;
  const Chunk* own_input_;
};

}  // namespace torchlass::gemm
