#pragma once

#include "torchlass/arch/cluster.h"
#include "torchlass/arch/memory.h"
#include "torchlass/arch/thread.h"
#include "torchlass/epilogue/partitions.h"
#include "torchlass/scheduler/stream_k.h"

namespace torchlass::mainloop {

// Adds up the pieces of a tile that stream-K has cut. Each warp leaves its sums in a workspace and
// counts itself in. The last to come adds them all in a fixed order, so none waits for another.
//
// A count is valid only beside the launch's token, and the last warp wipes it. So the workspace may
// hold anything at the start, and needs no launch to clear it.
template <class Accumulators, int kWarps>
struct PieceSums {
  using Partial = epilogue::PartialSums<Accumulators>;
  using Count = uint64_t;

  // For each block of the launch. No block has more than two pieces on average.
  static constexpr int kCountBytes = round_up<int>(kWarps * sizeof(Count), 128);
  static constexpr int kWorkspaceBytes = kCountBytes + 2 * kWarps * sizeof(Partial);

  // Returns whether this warp now holds the total. `warp` counts within the tile.
  static TORCHLASS_DEVICE bool meet(Accumulators& d, const gemm::StreamSchedule& stream,
                                    const scheduler::StreamK& scheduler,
                                    scheduler::StreamK::Piece own, int warp) {
    const int size = scheduler.cluster_size(), seat = arch::cluster_rank() * kWarps + warp;
    Count* const count = static_cast<Count*>(stream.workspace) + own.tile * size * kWarps + seat;
    const auto partial = [&](int part) -> Partial& {
      char* const first =
          static_cast<char*>(stream.workspace) + stream.clusters * size * kCountBytes;
      return reinterpret_cast<Partial*>(
          first)[scheduler.number_of({own.tile, part}) * size * kWarps + seat];
    };
    // The first two parts can be added in either order, so their sums may stay in registers.
    const bool stays = own.part < 2;
    const Count others_in = stream.token + scheduler.parts - 1;
    Count seen = arch::of_first_lane(arch::load_acquiring(count));
    if (!stays || __any_sync(~0u, seen != others_in)) {
      partial(own.part).deposit(d, arch::lane_index());
      // The first lane releases and acquires for all.
      __syncwarp();
      if (__any_sync(~0u, count_in(count, seen, stream.token) != others_in)) return false;
    }
    __syncwarp();
    if (arch::elect_one()) *count = 0;

    // Only a negative zero leaves every number as it is.
    TORCHLASS_UNROLL
    for (int i = 0; i < d.kSize; ++i) d[i] = stays ? d[i] : -0.f;
    TORCHLASS_NO_UNROLL
    for (int part = 0; part < scheduler.parts; ++part) {
      if (stays && part == own.part) continue;
      const float4* const from = &partial(part).quads[0][arch::lane_index()];
      TORCHLASS_UNROLL
      for (int i = 0; i < Partial::kQuads; ++i) Partial::add(d, i, __ldcg(from + i * kWarpSize));
    }
    return true;
  }

 private:
  // Returns what was there before. All lanes loop, or the kernel would lose its uniform registers.
  static TORCHLASS_DEVICE Count count_in(Count* count, Count seen, Count token) {
    for (Count expected = ~seen; __any_sync(~0u, seen != expected);) {
      expected = seen;
      const Count next = (expected >> 8 == token >> 8 ? expected : token) + 1;
      seen = arch::of_first_lane(
          arch::compare_and_swap_if(arch::lane_index() == 0, count, expected, next));
    }
    return seen;
  }
};

}  // namespace torchlass::mainloop
