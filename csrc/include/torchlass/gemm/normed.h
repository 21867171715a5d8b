// Decoding's RMSNorm, the layers after it, and their rotation or gate, as one launch.
//
// The norm's factor is one number for each row, so it waits for the epilogue. Each lane copies just
// the weights that it gives to mma.sync, so it needs no barrier for them, and can have any two
// rows: it takes a pair that RoPE or the gate combines. A unit is eight pairs, and a block's warps
// take its K in turn. Their copies run on into the block's next unit.
#pragma once

#include "torchlass/arch/memory.h"
#include "torchlass/arch/mma.h"
#include "torchlass/arch/thread.h"
#include "torchlass/launch/normed.h"
#include "torchlass/pass/block_sum.h"

namespace torchlass::gemm {

struct NormedParams : NormedLayers {
  static constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kPairs = 8, kStages = 4;
  // In a step a lane has two chunks of each of its rows, and a block this much of K.
  static constexpr int kChunks = 4, kStep = kWarps * 64;
  static constexpr int kRingBytes = kStages * kChunks * kThreads * Chunk::kBytes;

  int units = 0, steps;

  explicit NormedParams(const NormedLayers& args)
      : NormedLayers(args), steps(ceil_div(args.depth, kStep)) {
    for (int i = 0; i < (is_gated ? 1 : count); ++i) units += ceil_div(layers[i].pairs, kPairs);
  }

  // Of the weighted input in shared memory, in chunks. The padding keeps two rows on other banks.
  TORCHLASS_HOST_DEVICE int row_stride() const { return steps * kStep / Chunk::kElements + 4; }
  int shared_bytes() const { return kRingBytes + rows * row_stride() * Chunk::kBytes; }

  struct Unit {
    int layer, first_pair;
  };

  TORCHLASS_HOST_DEVICE Unit unit(int index) const {
    Unit found{0, index * kPairs};
    while (found.first_pair >= layers[found.layer].pairs)
      found.first_pair -= round_up(layers[found.layer++].pairs, kPairs);
    return found;
  }
};

// One lane's weights, on their way through its own slots of the ring.
class NormedWeights {
  using P = NormedParams;

 public:
  TORCHLASS_DEVICE NormedWeights(const P& params, Chunk* ring)
      : params_(params), slots_(ring + threadIdx.x) {
    locate();
  }

  // The place along K of one of a lane's two chunks.
  static TORCHLASS_DEVICE int depth_of(int step, int chunk) {
    return step * P::kStep + threadIdx.x / kWarpSize * 64 + chunk * 32 +
           threadIdx.x % 4 * Chunk::kElements;
  }

  TORCHLASS_DEVICE void prefetch() const {
    for (int i = 0; i < 2 * P::kStages; ++i) {
      const int k = depth_of(i / 2, threadIdx.x % 2);
      if (k < params_.depth && threadIdx.x % 4 < 2) arch::prefetch_l2(rows_[i % 2] + k);
    }
  }

  // It commits past the last unit too, so that the count of pending groups stays the same.
  TORCHLASS_DEVICE void request() {
    if (unit_ < params_.units) {
      TORCHLASS_UNROLL
      for (int i = 0; i < P::kChunks; ++i) {
        const int k = depth_of(step_, i % 2);
        const bool is_inside = k < params_.depth;
        arch::cp_async<Chunk::kBytes>(slot(i), rows_[i / 2] + (is_inside ? k : 0),
                                      is_inside ? Chunk::kBytes : 0);
      }
      if (++step_ == params_.steps) step_ = 0, unit_ += gridDim.x, locate();
    }
    arch::cp_async_commit();
    stage_ = (stage_ + 1) % P::kStages;
  }

  // The oldest step: both chunks of the first row, and then of the second.
  TORCHLASS_DEVICE Array<Chunk, P::kChunks> take() const {
    arch::cp_async_wait<P::kStages - 1>();
    return {*slot(0), *slot(1), *slot(2), *slot(3)};
  }

 private:
  TORCHLASS_DEVICE Chunk* slot(int chunk) const {
    return slots_ + (stage_ * P::kChunks + chunk) * P::kThreads;
  }

  TORCHLASS_DEVICE void locate() {
    if (unit_ >= params_.units) return;
    const auto [index, first_pair] = params_.unit(unit_);
    const int pair =
        smaller<int>(first_pair + threadIdx.x % kWarpSize / 4, params_.layers[index].pairs - 1);
    TORCHLASS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto [layer, col] = params_.place(index, pair, half);
      rows_[half] = static_cast<const bfloat16*>(layer.weight.data) + layer.weight.offset(col);
    }
  }

  const P& params_;
  Chunk* slots_;
  const bfloat16* rows_[2];
  int unit_ = blockIdx.x, step_ = 0, stage_ = 0;
};

// Writes the input times the norm's weight, padded with zeros. Returns this warp's sum of squares.
TORCHLASS_DEVICE float weigh_row(const NormedParams& params, int row, Chunk* to) {
  using Pack = pass::Pack<bfloat16>;
  float squares = 0;
#pragma unroll 2
  for (int chunk = threadIdx.x; chunk < params.row_stride(); chunk += params.kThreads) {
    const int k = chunk * Chunk::kElements;
    Pack input, weight;
    input.load(params.input, params.input.offset(row) + k, k < params.depth);
    weight.load(params.norm_weight, k, k < params.depth);
    const pass::Floats x = input.widen(params.input);
    const pass::Floats factors = pass::factors_of(weight.widen(params.norm_weight),
                                                  params.norm_weight, params.weight_offset);
    Chunk weighted;
    TORCHLASS_UNROLL
    for (int i = 0; i < Chunk::kElements; i += 2) {
      squares = fmaf(x[i], x[i], fmaf(x[i + 1], x[i + 1], squares));
      weighted.words[i / 2] = Numeric<bfloat16>::pack(x[i] * factors[i], x[i + 1] * factors[i + 1]);
    }
    to[chunk] = weighted;
  }
  return pass::warp_sum<1>({squares})[0];
}

static __global__ void __launch_bounds__(NormedParams::kThreads, 2)
    normed_layers(const __grid_constant__ NormedParams params) {
  using P = NormedParams;
  extern __shared__ Chunk ring[];
  // With two sets of products in turn, one barrier keeps a unit from overtaking the last one's
  // reads.
  __shared__ float products[2][P::kWarps][2][P::kPairs][kMaxNormedRows],
      squares[P::kWarps][kMaxNormedRows];
  Chunk* const inputs = ring + P::kRingBytes / Chunk::kBytes;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;

  NormedWeights weights(params, ring);
  weights.prefetch();
  if (blockIdx.x == 0 && params.norm_weight && threadIdx.x * 32 < params.depth)
    arch::prefetch_l2(params.norm_weight.at(threadIdx.x * 32));
  arch::wait_for_previous_kernel();
  arch::admit_next_kernel();
  TORCHLASS_NO_UNROLL
  for (int stage = 0; stage < P::kStages; ++stage) weights.request();
  TORCHLASS_NO_UNROLL
  for (int row = 0; row < params.rows; ++row) {
    const float sum = weigh_row(params, row, inputs + row * params.row_stride());
    if (lane == 0) squares[warp][row] = sum;
  }
  __syncthreads();

  // A lane past the last row repeats that one, into sums that are never read.
  const Chunk* const own = inputs + smaller(lane / 4, params.rows - 1) * params.row_stride();
  for (int unit = blockIdx.x, turn = 0; unit < params.units; unit += gridDim.x, turn ^= 1) {
    float sums[4]{};
    TORCHLASS_NO_UNROLL
    for (int step = 0; step < params.steps; ++step) {
      const auto chunks = weights.take();
      // The order of K within a step does not matter, as long as both operands have it.
      TORCHLASS_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Chunk b = own[weights.depth_of(step, i) / Chunk::kElements];
        const auto &top = chunks[i].words, &bottom = chunks[2 + i].words;
        TORCHLASS_UNROLL
        for (int j = 0; j < 4; j += 2) {
          const uint32_t a[] = {top[j], bottom[j], top[j + 1], bottom[j + 1]};
          arch::MmaSync<bfloat16>::mma(sums, a, b.words + j);
        }
      }
      weights.request();
    }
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
    const float scale = rsqrtf(total / params.depth + params.epsilon);
    if (first_pair + pair < params.layers[layer].pairs)
      params.finish(layer, first_pair + pair, row, first * scale, second * scale);
  }
}

}  // namespace torchlass::gemm
