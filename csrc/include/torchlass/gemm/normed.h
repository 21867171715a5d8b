// Decoding's RMSNorm, the layers after it, and their rotation or gate, as one launch.
//
// The norm's factor is one number for each row, so it waits for the epilogue.
#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/gemm/normed_weights.h"
#include "torchlass/pass/block_sum.h"

namespace torchlass::gemm {

// Writes the input times the norm's weight, padded with zeros. Returns this warp's sum of squares.
template <class Weights, class Element = typename Weights::Element>
TORCHLASS_DEVICE float weigh_row(const NormedParams& params, int row, Chunk* to) {
  constexpr int kAtOnce = 4, kThreads = NormedParams::kThreads;
  const int chunks = params.steps * Weights::kStep / Chunk::kElements;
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
      to[Weights::slot_of(first + i * kThreads)] = weighted;
    }
  }
  return pass::warp_sum<1>({squares})[0];
}

template <class Weights>
__global__ void __launch_bounds__(NormedParams::kThreads, 2)
    normed_layers(const __grid_constant__ NormedParams params) {
  using P = NormedParams;
  extern __shared__ Chunk ring[];
  // With two sets of products in turn, one barrier keeps a unit from overtaking the last one's
  // reads.
  __shared__ float products[2][P::kWarps][2][P::kPairs][kMaxNormedRows],
      squares[P::kWarps][kMaxNormedRows];
  Chunk* const inputs = ring + Weights::kRingBytes / Chunk::kBytes;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;

  Weights weights(params, ring);
  weights.prefetch();
  if (blockIdx.x == 0 && params.norm_weight && threadIdx.x * 32 < params.depth)
    arch::prefetch_l2(params.norm_weight.at(threadIdx.x * 32));
  arch::wait_for_previous_kernel();
  arch::admit_next_kernel();
  weights.start();
  TORCHLASS_NO_UNROLL
  for (int row = 0; row < params.rows; ++row) {
    const float sum = weigh_row<Weights>(params, row, inputs + row * params.row_stride);
    if (lane == 0) squares[warp][row] = sum;
  }
  __syncthreads();

  // A lane past the last row repeats that one, into sums that are never read.
  const Chunk* const own = inputs + smaller(lane / 4, params.rows - 1) * params.row_stride;
  for (int unit = blockIdx.x, turn = 0; unit < params.units; unit += gridDim.x, turn ^= 1) {
    float sums[4]{};
    TORCHLASS_NO_UNROLL
    for (int step = 0; step < params.steps; ++step) weights.multiply(sums, own, step);
    TORCHLASS_UNROLL
    for (int i = 0; i < 4; ++i)
      products[turn][warp][i / 2][lane / 4][2 * (lane % 4) + i % 2] = sums[i];
    __syncthreads();

    const int pair = threadIdx.x % P::kPairs, row = threadIdx.x / P::kPairs;
    if (row >= params.rows) continue;
    const auto [layer, first_pair] = params.unit(unit);
    float first = 0, second = 0, total = 0;
    TORCHLASS_UNROLL
    for (int i = 0; i < P::kWarps; ++i) {
      first += products[turn][i][0][pair][row], second += products[turn][i][1][pair][row];
      total += squares[i][row];
    }
    const float scale = params.has_norm ? rsqrtf(total / params.depth + params.epsilon) : 1;
    if (first_pair + pair >= params.layers[layer].pairs) continue;
    const P::Places places = params.places(layer, first_pair + pair);
    first = Weights::mend(first, params, places[0], inputs + row * params.row_stride);
    second = Weights::mend(second, params, places[1], inputs + row * params.row_stride);
    params.finish(layer, first_pair + pair, row, first * scale, second * scale);
  }
}

}  // namespace torchlass::gemm
