#pragma once

#include "torchlass/arch/cluster.h"
#include "torchlass/arch/thread.h"
#include "torchlass/epilogue/partitions.h"
#include "torchlass/gemm/scheduler.h"

namespace torchlass::gemm {

// Sums the parts of K that the blocks of one cluster computed, in a fixed order and with no
// workspace. Each warp's tile has one owning block; the others write their sums into that block's
// pipeline stages, which are idle by then.
template <class Accumulators, int kWarps>
struct ClusterSplit {
  using Partial = epilogue::PartialSums<Accumulators>;

  static constexpr int shared_bytes(int splits) {
    return ceil_div(kWarps, splits) * (splits - 1) * sizeof(Partial);
  }

  // Returns whether this warp now holds the total.
  static TORCHLASS_DEVICE bool reduce(Accumulators& d, char* stages, const TileScheduler& scheduler,
                                      int warp) {
    const int rank = arch::cluster_rank(), lane = arch::lane_index();
    const int splits = scheduler.cluster_splits, split = scheduler.split(rank),
              owner = warp % splits;
    Partial* partials = reinterpret_cast<Partial*>(stages) + warp / splits * (splits - 1);

    arch::cluster_sync_relaxed();
    if (split != owner) {
      const int owner_rank = rank + (owner - split) * scheduler.blocks_per_split();
      arch::peer_pointer(partials + split - (split > owner), owner_rank)->deposit(d, lane);
    }
    arch::cluster_sync();
    if (split != owner) return false;
    TORCHLASS_NO_UNROLL
    for (int i = 0; i < splits - 1; ++i) partials[i].add_to(d, lane);
    return true;
  }

  // The cluster's barriers count the threads that hold no accumulators too.
  static TORCHLASS_DEVICE void stand_by() {
    arch::cluster_sync_relaxed();
    arch::cluster_sync_relaxed();
  }
};

}  // namespace torchlass::gemm
