// Decoding's RMSNorm, the layers after it, and their rotation or gate, as one launch.
//
// The norm's factor is one number for each row, so it waits for the epilogue. Weights go straight
// from memory to mma.sync's registers, so a lane can have any two rows of them: it takes a pair
// that RoPE or the gate combines. A block has eight pairs, and its warps take K in turn.
#pragma once

#include "torchlass/arch/memory.h"
#include "torchlass/arch/mma.h"
#include "torchlass/arch/thread.h"
#include "torchlass/launch/normed.h"
#include "torchlass/pass/pack.h"

namespace torchlass::gemm {

struct NormedShape {
  static constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kPairs = 8;
  // A warp's step is 128 bytes of each row: two chunks for each of its four lanes.
  static constexpr int kStep = 64, kStepsInFlight = 2;
  static constexpr int kPrefetchedElements = 1024;
};

// One lane's sums. The order of K within a step does not matter, as long as both operands have it.
class NormedSums : NormedShape {
  using Pack = pass::Pack<bfloat16>;
  static constexpr int kChunks = 2 * kStepsInFlight;

 public:
  // Rows `2 * (lane % 4)` and the next, of the pair's first output and then of its second.
  Array<float, 4> products{};
  // Of a part of row `lane / 4`.
  float squares = 0;

  TORCHLASS_DEVICE void add(const NormedLayers& args, const bfloat16* const (&weights)[2],
                            int first) {
    const int row = threadIdx.x % kWarpSize / 4;
    Chunk of_weights[kChunks][2]{};
    Pack inputs[kChunks], factors[kChunks];
    TORCHLASS_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const int k = first + i / 2 * kWarps * kStep + i % 2 * kStep / 2;
      TORCHLASS_UNROLL
      for (int half = 0; half < 2 && k < args.depth; ++half)
        of_weights[i][half] =
            bit_cast<Chunk>(__ldcs(reinterpret_cast<const uint4*>(weights[half] + k)));
      inputs[i].load(args.input, args.input.offset(row) + k, row < args.rows && k < args.depth);
      factors[i].load(args.norm_weight, k, row < args.rows && k < args.depth);
    }
    TORCHLASS_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const pass::Floats x = inputs[i].widen(args.input);
      const pass::Floats scale = pass::factors_of(factors[i].widen(args.norm_weight),
                                                  args.norm_weight, args.weight_offset);
      uint32_t b[4];
      TORCHLASS_UNROLL
      for (int j = 0; j < pass::kPackWidth; j += 2) {
        squares = fmaf(x[j], x[j], fmaf(x[j + 1], x[j + 1], squares));
        b[j / 2] = Numeric<bfloat16>::pack(x[j] * scale[j], x[j + 1] * scale[j + 1]);
      }
      TORCHLASS_UNROLL
      for (int j = 0; j < 4; j += 2) {
        const auto &top = of_weights[i][0].words, &bottom = of_weights[i][1].words;
        const uint32_t a[] = {top[j], bottom[j], top[j + 1], bottom[j + 1]};
        arch::MmaSync<bfloat16>::mma(products.items, a, b + j);
      }
    }
  }
};

static __global__ void __launch_bounds__(NormedShape::kThreads, 2)
    normed_layers(const __grid_constant__ NormedLayers args) {
  using S = NormedShape;
  __shared__ float products[S::kWarps][2][S::kPairs][kMaxNormedRows],
      squares[S::kWarps][kMaxNormedRows];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  int index = 0, first_pair = blockIdx.x * S::kPairs;
  while (first_pair >= args.layers[index].pairs)
    first_pair -= round_up(args.layers[index++].pairs, S::kPairs);
  const int pairs = args.layers[index].pairs;

  const bfloat16* weights[2];
  TORCHLASS_UNROLL
  for (int half = 0; half < 2; ++half) {
    const auto [layer, col] = args.place(index, smaller(first_pair + lane / 4, pairs - 1), half);
    weights[half] = static_cast<const bfloat16*>(layer.weight.data) + layer.weight.offset(col);
    // While the previous kernel ends.
    for (int k = (4 * warp + lane % 4) * 32; k < smaller(args.depth, S::kPrefetchedElements);
         k += 4 * S::kWarps * 32)
      arch::prefetch_l2(weights[half] + k);
  }
  if (blockIdx.x == 0 && args.norm_weight && threadIdx.x * 32 < args.depth)
    arch::prefetch_l2(args.norm_weight.at(threadIdx.x * 32));
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();

  NormedSums sums;
  TORCHLASS_NO_UNROLL
  for (int k = warp * S::kStep; k < args.depth; k += S::kStepsInFlight * S::kWarps * S::kStep)
    sums.add(args, weights, k + lane % 4 * pass::kPackWidth);
  TORCHLASS_UNROLL
  for (int i = 0; i < 4; ++i)
    products[warp][i / 2][lane / 4][2 * (lane % 4) + i % 2] = sums.products[i];
  sums.squares += __shfl_xor_sync(~0u, sums.squares, 1);
  sums.squares += __shfl_xor_sync(~0u, sums.squares, 2);
  if (lane % 4 == 0) squares[warp][lane / 4] = sums.squares;
  __syncthreads();

  const int pair = threadIdx.x % S::kPairs, row = threadIdx.x / S::kPairs;
  if (row >= args.rows || first_pair + pair >= pairs) return;
  float first = 0, second = 0, total = 0;
  TORCHLASS_UNROLL
  for (int i = 0; i < S::kWarps; ++i)
    first += products[i][0][pair][row], second += products[i][1][pair][row],
        total += squares[i][row];
  const float scale = rsqrtf(total / args.depth + args.epsilon);
  args.finish(index, first_pair + pair, row, first * scale, second * scale);
}

}  // namespace torchlass::gemm
