// Decoding's RMSNorm, the layers after it, and their rotation or gate, as one launch.
//
// The norm divides a whole row by one number, so that is applied to the finished sums.
#pragma once

#include "torchlass/gemm/few_rows.h"
#include "torchlass/gemm/normed_weights.h"
#include "torchlass/pass/block_sum.h"
#include "torchlass/pass/pack.h"

namespace torchlass::gemm {

// Writes the input times the norm's weight to shared memory, padded with zeros, with a team of
// warps for each row. Returns this warp's sum of squares. Calls `meanwhile` after its first loads.
template <class Format, class Element = typename Format::Element>
TORCHLASS_DEVICE float weigh_rows(const NormedParams& params, Chunk* rows, auto meanwhile) {
  using Stream = WeightStream<Format>;
  constexpr int kAtOnce = Format::kBits < 16 ? 8 : 4;
  const int threads = kWarpSize << params.team_bits,
            row = threadIdx.x / kWarpSize >> params.team_bits;
  const int chunks = params.steps * Stream::kStep / Chunk::kElements;
  const bool has_row = row < params.rows;
  Chunk* const to = rows + row * params.row_stride;
  float squares = 0;
  TORCHLASS_NO_UNROLL
  for (int done = 0; done < chunks; done += kAtOnce * threads) {
    const int first = done + (threadIdx.x & threads - 1);
    pass::Pack<Element> inputs[kAtOnce], weights[kAtOnce];
    TORCHLASS_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const int k = (first + i * threads) * Chunk::kElements;
      inputs[i].load(params.input, params.input.offset(row) + k, has_row && k < params.depth);
      weights[i].load(params.norm_weight, k, k < params.depth);
    }
    if (done == 0) meanwhile();
    TORCHLASS_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (!has_row || first + i * threads >= chunks) break;
      const pass::Floats x = inputs[i].widen(params.input);
      const pass::Floats factors = pass::factors_of(weights[i].widen(params.norm_weight),
                                                    params.norm_weight, params.weight_offset);
      Chunk weighted;
      TORCHLASS_UNROLL
      for (int j = 0; j < Chunk::kElements; j += 2) {
        squares = fmaf(x[j], x[j], fmaf(x[j + 1], x[j + 1], squares));
        const int low = Format::neighbour_at(j), high = Format::neighbour_at(j + 1);
        weighted.words[j / 2] =
            Numeric<Element>::pack(x[low] * factors[low], x[high] * factors[high]);
      }
      to[Stream::slot_of(first + i * threads)] = weighted;
    }
  }
  return pass::warp_sum<1>({squares})[0];
}

// Decoding's Weights. A block keeps the whole input in shared memory, after its stream's ring.
template <class Format>
class NormedWeights {
  using Stream = WeightStream<Format>;
  using Element = typename Format::Element;

 public:
  using Params = NormedParams;
  using Sums = PartSums<kMaxNormedRows, Params::kPairs, 2, Params::kWarps>;
  static constexpr int kThreads = Params::kThreads, kBlocksPerSm = 2;
  static constexpr int kUnitsAtOnce = Format::kBits < 16 ? 4 : 2;
  static constexpr bool kAdmitsLate = true;
  // Of shared memory, for the sums and the squares.
  static constexpr int kStaticBytes = kUnitsAtOnce * sizeof(Sums) + 1024;

  TORCHLASS_DEVICE explicit NormedWeights(const Params& params) : stream_(params, ring()) {
    if (blockIdx.x == 0 && params.norm_weight && threadIdx.x * 32 < params.depth)
      arch::prefetch_l2(params.norm_weight.at(threadIdx.x * 32));
  }

  TORCHLASS_DEVICE void start(const Params& params) {
    // The ring starts after the input's loads, which would otherwise queue behind it.
    const float sum = weigh_rows<Format>(params, input(params, 0), [&] { stream_.start(); });
    if (threadIdx.x % kWarpSize == 0) squares(threadIdx.x / kWarpSize) = sum;
    __syncthreads();
    // A lane past the last row repeats that one, into sums that are never written.
    own_input_ = input(params, smaller<int>(threadIdx.x % kWarpSize / 4, params.rows - 1));
  }

  TORCHLASS_DEVICE void multiply(const Params& params, int, Sums& parts) {
    Array<WarpSums<Element>, 2> sums{};
    TORCHLASS_NO_UNROLL
    for (int step = 0; step < params.steps; ++step) stream_.multiply(sums, own_input_, step);
    TORCHLASS_UNROLL
    for (int i = 0; i < 4; ++i) sums[0].sums[i] += sums[1].sums[i];
    sums[0].put(parts, threadIdx.x);
  }

  TORCHLASS_DEVICE void correct(const Params& params, const Params::Target& target,
                                Sums::Totals& totals) const {
    float sum = 0;
    TORCHLASS_UNROLL
    for (int warp = 0; warp < Params::kWarps; ++warp)
      sum += warp >> params.team_bits == target.row ? squares(warp) : 0;
    const float scale = params.has_norm ? rsqrtf(sum / params.depth + params.epsilon) : 1;
    const Params::Places places = params.places(target.layer, target.pair);
    const auto input_at = [&](int at) {
      const Chunk* const chunk = input(params, target.row) + Stream::slot_of(at / Chunk::kElements);
      return to_float(reinterpret_cast<const Element*>(chunk)[at % Chunk::kElements]);
    };
    TORCHLASS_UNROLL
    for (int i = 0; i < 2; ++i)
      totals[i] = Format::mend(totals[i], params, places[i], input_at) * scale;
  }

 private:
  static TORCHLASS_DEVICE Chunk* ring() {
    extern __shared__ Chunk chunks[];
    return chunks;
  }

  static TORCHLASS_DEVICE float& squares(int warp) {
    __shared__ float of_warps[Params::kWarps];
    return of_warps[warp];
  }

  static TORCHLASS_DEVICE Chunk* input(const Params& params, int row) {
    return ring() + params.stages * params.stage_size + row * params.row_stride;
  }

  Stream stream_;
  const Chunk* own_input_;
};

}  // namespace torchlass::gemm
