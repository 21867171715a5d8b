#pragma once

#include "torchlass/arch/mbarrier.h"
#include "torchlass/arch/thread.h"
#include "torchlass/epilogue/partitions.h"
#include "torchlass/scheduler/dense.h"

namespace torchlass::mainloop {

// Sums the parts of K that the blocks of one cluster computed. Each warp's tile has one owning
// block, and the others send their sums into its last stages.
//
// If the ring can do without those, a warp sends as soon as it is done. Otherwise the whole cluster
// must first meet, to know that the stages are idle.
template <class Accumulators, int kWarps, int kStageBytes>
class ClusterSplit {
  using Partial = epilogue::PartialSums<Accumulators>;

 public:
  // The ring's length, after any stages that are set aside for the sums.
  int stages;

  ClusterSplit(const gemm::Schedule& schedule, int steps) : splits_(schedule.cluster_splits) {
    const int splits = schedule.cluster_splits, all = schedule.stages;
    const int bytes = ceil_div(kWarps, splits) * (splits - 1) * sizeof(Partial);
    const int left = all - ceil_div(bytes, kStageBytes);
    require(left >= 0, "this kernel cannot sum that many parts of K in a cluster");
    const int enough = smaller(ceil_div(steps, splits * schedule.slices), larger(2 * all / 3, 4));
    shares_ring_ = splits > 1 && left < larger(enough, 2);
    stages = shares_ring_ ? all : left;
    offset_ = left * kStageBytes;
  }

  // Every thread of the cluster has to come here once.
  TORCHLASS_DEVICE void give_up_ring() const {
    if (shares_ring_) arch::cluster_sync();
  }

  // Returns whether this warp now holds the total. `delivered` is the warp's own barrier.
  TORCHLASS_DEVICE bool meet(Accumulators& d, char* ring, arch::Mbarrier& delivered,
                             const scheduler::Dense& scheduler, int warp) const {
    const int rank = arch::cluster_rank(), lane = arch::lane_index();
    const int split = scheduler.seats[rank].split, senders = scheduler.cluster_splits - 1;
    const auto [slot, owner] = splits_.divide(warp);
    Partial* partials = reinterpret_cast<Partial*>(ring + offset_) + slot * senders;

    give_up_ring();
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

 private:
  Divisor splits_;
  int offset_;
  bool shares_ring_;
};

}  // namespace torchlass::mainloop
