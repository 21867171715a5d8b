#pragma once

#include "torchlass/arch/mbarrier.h"
#include "torchlass/arch/thread.h"
#include "torchlass/epilogue/partitions.h"
#include "torchlass/scheduler/dense.h"

namespace torchlass::mainloop {

// Sums the parts of K that the blocks of one cluster computed, in a fixed order and with no
// workspace. Each warp's tile has one owning block; the others send their sums into that block's
// pipeline stages, which are idle by then.
template <class Accumulators, int kWarps>
struct ClusterSplit {
  using Partial = epilogue::PartialSums<Accumulators>;

  static constexpr int shared_bytes(int splits) {
    return ceil_div(kWarps, splits) * (splits - 1) * sizeof(Partial);
  }

  // Returns whether this warp now holds the total. `delivered` is the warp's own barrier.
  static TORCHLASS_DEVICE bool reduce(Accumulators& d, char* stages, arch::Mbarrier& delivered,
                                      const scheduler::Dense& scheduler, Divisor splits, int warp) {
    const int rank = arch::cluster_rank(), lane = arch::lane_index();
    const int split = scheduler.seats[rank].split, senders = scheduler.cluster_splits - 1;
    const auto [slot, owner] = splits.divide(warp);
    Partial* partials = reinterpret_cast<Partial*>(stages) + slot * senders;

    // Every thread of the cluster meets here, the producer's warps too, and gives up the stages.
    arch::cluster_sync();
    if (split != owner) {
      const int owner_rank = rank + (owner - split) * scheduler.blocks_per_split();
      Partial& target = partials[split - (split > owner)];
      TORCHLASS_UNROLL
      for (int i = 0; i < Partial::kQuads; ++i) {
        delivered.send_to_block(owner_rank, &target.quads[0][lane], i * kWarpSize,
                                Partial::quad(d, i));
      }
      return false;
    }
    if (lane == 0) delivered.arrive_expecting(senders * sizeof(Partial));
    delivered.acquire_from_cluster(0);
    TORCHLASS_NO_UNROLL
    for (int i = 0; i < senders; ++i) partials[i].add_to(d, lane);
    return true;
  }
};

}  // namespace torchlass::mainloop
