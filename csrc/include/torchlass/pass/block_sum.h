// Sums over a block's threads, and over the blocks of a launch, always in the same order.
#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/pass/pack.h"

namespace torchlass::pass {

inline constexpr int kMaxBlockThreads = 512;

// Over the `width` neighbouring lanes that the mask names. It is a power of two.
template <int kCount>
TORCHLASS_DEVICE Array<float, kCount> warp_sum(Array<float, kCount> values, int width = kWarpSize,
                                               unsigned mask = ~0u) {
  TORCHLASS_UNROLL
  for (int bit = 1; bit < kWarpSize; bit *= 2) {
    if (bit >= width) break;
    TORCHLASS_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] += __shfl_xor_sync(mask, values[i], bit);
  }
  return values;
}

// Every thread calls it, and gets the totals.
template <int kCount>
class BlockSum {
 public:
  using Values = Array<float, kCount>;

  TORCHLASS_DEVICE Values operator()(Values values) {
    // With two buffers in turn, one barrier keeps a write from overtaking the last call's reads.
    __shared__ Values of_warps[2][kMaxBlockThreads / kWarpSize];
    Values* const buffer = of_warps[turn_ ^= 1];
    const int lane = threadIdx.x % kWarpSize;
    values = warp_sum(values);
    if (lane == 0) buffer[threadIdx.x / kWarpSize] = values;
    __syncthreads();
    return warp_sum(lane < blockDim.x / kWarpSize ? buffer[lane] : Values{});
  }

 private:
  int turn_ = 0;
};

// A parameter's gradient, as one row of floats from each team that had a share in it. With
// several samples, each has `count` such rows and a row of the result.
struct Shares {
  Rows partials, result;
  int count = 0;
};

struct ShareParams {
  static constexpr int kThreads = 256;
  Array<Shares, 2> shares;
  int packs = 0;
};

// A block has one pack of one result, for one sample.
static __global__ void __launch_bounds__(ShareParams::kThreads)
    sum_shares(const __grid_constant__ ShareParams params) {
  constexpr int kInFlight = 5;
  const Shares& shares = params.shares[blockIdx.x % 2];
  const int col = blockIdx.x / 2 % params.packs * kPackWidth,
            sample = blockIdx.x / 2 / params.packs;
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();
  if (!shares.result) return;

  Floats sums{};
  for (int first = threadIdx.x; first < shares.count; first += kInFlight * blockDim.x) {
    AnyPack packs[kInFlight];
    TORCHLASS_UNROLL
    for (int j = 0; j < kInFlight; ++j) {
      const int share = first + j * blockDim.x;
      packs[j].load(shares.partials, shares.partials.offset(sample * shares.count + share) + col,
                    share < shares.count);
    }
    TORCHLASS_UNROLL
    for (int i = 0; i < kInFlight * kPackWidth; ++i)
      sums[i % kPackWidth] += bit_cast<Floats>(packs[i / kPackWidth])[i % kPackWidth];
  }
  sums = BlockSum<kPackWidth>()(sums);
  if (threadIdx.x == 0) AnyPack::write(shares.result, shares.result.offset(sample) + col, sums);
}

}  // namespace torchlass::pass
