// The passes around an expert layer's GEMMs. None has an atomic, so all give the same bits each
// time.
#pragma once

#include <climits>

#include "torchlass/arch/thread.h"
#include "torchlass/launch/routing.h"
#include "torchlass/pass/pack.h"

namespace torchlass::pass {

inline constexpr int kMaxSortingThreads = 1024, kCombiningThreads = 128, kTailThreads = 256;

// A block has one expert, or the last block all others. Each warp reads its stretch of the choices
// twice: to count those that come before its own, and then to place those.
static __global__ void __launch_bounds__(kMaxSortingThreads)
    sort_choices(const __grid_constant__ Sorting sorting) {
  constexpr int kInFlight = 8;
  __shared__ int lower[kWarpSize], own[kWarpSize];
  const int expert = blockIdx.x, warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int count = sorting.tokens * sorting.top_k, warps = blockDim.x / kWarpSize;
  const int stretch = round_up(ceil_div(count, warps), kWarpSize),
            end = smaller(count, (warp + 1) * stretch);
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();

  const auto for_each_choice = [&](auto body) {
    for (int first = warp * stretch; first < end; first += kInFlight * kWarpSize) {
      int keys[kInFlight];
      TORCHLASS_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int index = first + i * kWarpSize + lane;
        keys[i] =
            index < end ? smaller<uint64_t>(sorting.choices[index], sorting.experts) : INT_MAX;
      }
      TORCHLASS_UNROLL
      for (int i = 0; i < kInFlight; ++i) body(first + i * kWarpSize + lane, keys[i]);
    }
  };
  int below = 0, equal = 0;
  for_each_choice([&](int, int key) { below += key < expert, equal += key == expert; });
  below = __reduce_add_sync(~0u, below), equal = __reduce_add_sync(~0u, equal);
  if (lane == 0) lower[warp] = below, own[warp] = equal;
  __syncthreads();

  int slot = __reduce_add_sync(~0u, lane < warps ? lower[lane] + (lane < warp ? own[lane] : 0) : 0);
  if (threadIdx.x == blockDim.x - 1 && expert < sorting.experts)
    sorting.group_ends[expert] = slot + equal;
  if (equal == 0) return;
  for_each_choice([&](int index, int key) {
    const unsigned found = __ballot_sync(~0u, key == expert);
    if (key == expert) {
      const int place = slot + __popc(found & ((1u << lane) - 1));
      sorting.slots[index] = expert < sorting.experts ? place : -1;
      sorting.order[place] = index, sorting.sources[place] = index / sorting.top_k;
    }
    slot += __popc(found);
  });
}

TORCHLASS_HOST_DEVICE int slot_of(const Combination& sum, int token, int choice) {
  return sum.slots ? sum.slots[int64_t{token} * sum.top_k + choice] : token;
}

TORCHLASS_HOST_DEVICE float weight_of(const Combination& sum, int token, int choice) {
  return sum.weights ? sum.weights.element(sum.weights.offset(token, choice)) : 1;
}

// A thread has one pack of one token.
TORCHLASS_DEVICE Coord combining_place(const Combination& sum) {
  const int blocks_per_token = ceil_div(sum.width, kCombiningThreads * kPackWidth);
  const int pack = blockIdx.x % blocks_per_token * kCombiningThreads + threadIdx.x;
  return {int(blockIdx.x / blocks_per_token), pack * kPackWidth};
}

template <class Element>
__global__ void __launch_bounds__(kCombiningThreads)
    combine_slots(const __grid_constant__ Combination sum) {
  constexpr int kInFlight = 4;
  const auto [token, col] = combining_place(sum);
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();
  if (col >= sum.width) return;

  Floats total{};
  TORCHLASS_UNROLL
  for (int j = 0; j < sum.addends.kSize; ++j) {
    const Floats values = AnyPack::read(sum.addends[j], sum.addends[j].offset(token) + col);
    TORCHLASS_UNROLL
    for (int i = 0; i < kPackWidth; ++i) total[i] += values[i];
  }
  for (int first = 0; first < sum.top_k; first += kInFlight) {
    int slots[kInFlight];
    float weights[kInFlight];
    Pack<Element> packs[kInFlight];
    TORCHLASS_UNROLL
    for (int j = 0; j < kInFlight; ++j)
      slots[j] = first + j < sum.top_k ? slot_of(sum, token, first + j) : -1;
    TORCHLASS_UNROLL
    for (int j = 0; j < kInFlight; ++j)
      packs[j].load(sum.rows, sum.rows.offset(slots[j]) + col, slots[j] >= 0);
    TORCHLASS_UNROLL
    for (int j = 0; j < kInFlight; ++j)
      weights[j] = slots[j] >= 0 ? weight_of(sum, token, first + j) : 0;
    TORCHLASS_UNROLL
    for (int j = 0; j < kInFlight; ++j) {
      const Floats values = packs[j].widen(sum.rows);
      TORCHLASS_UNROLL
      for (int i = 0; i < kPackWidth; ++i) total[i] = fmaf(weights[j], values[i], total[i]);
    }
  }
  AnyPack::write(sum.output, sum.output.offset(token) + col, total);
}

// The same threads, the other way: each reads its token's chunk once, and writes it to every slot.
static __global__ void __launch_bounds__(kCombiningThreads)
    spread_tokens(const __grid_constant__ Combination sum) {
  const auto [token, col] = combining_place(sum);
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();
  if (col >= sum.width) return;

  const Chunk chunk = *AnyPack::address(sum.output, sum.output.offset(token) + col);
#pragma unroll 4
  for (int choice = 0; choice < sum.top_k; ++choice) {
    const int slot = slot_of(sum, token, choice);
    if (slot >= 0) *AnyPack::address(sum.rows, sum.rows.offset(slot) + col) = chunk;
  }
}

// Where the groups reach to, as the scheduler sees it.
TORCHLASS_HOST_DEVICE int grouped_rows(const Tail& tail, int first, int step) {
  int end = 0;
  for (int group = first; group < tail.groups; group += step)
    end = larger(end, tail.group_ends[group]);
  return smaller(end, tail.rows);
}

static __global__ void zero_tail(const __grid_constant__ Tail tail) {
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();
  const int first = __reduce_max_sync(~0u, grouped_rows(tail, threadIdx.x % kWarpSize, kWarpSize));
  const int64_t end = tail.rows * tail.row_halves, threads = gridDim.x * kTailThreads;
  const int64_t thread = blockIdx.x * kTailThreads + threadIdx.x;
  // The tensor starts on a chunk, so only the tail's two ends need narrow stores.
  const int64_t begin = first * tail.row_halves;
  for (int64_t at = (begin / kPackWidth + thread) * kPackWidth; at < end;
       at += threads * kPackWidth)
    Chunk{}.store(tail.data + at, larger<int64_t>(begin - at, 0),
                  smaller<int64_t>(end - at, kPackWidth));
}

}  // namespace torchlass::pass
