// The Hopper kernel's Reduction: how the parts of a split K become one sum, in a fixed order. They
// meet in a cluster's shared memory, or for stream-K in a workspace.
#pragma once

#include "torchlass/epilogue/target.h"
#include "torchlass/mainloop/cluster_split.h"
#include "torchlass/mainloop/piece_sums.h"

namespace torchlass::mainloop {

template <class Mainloop, class Scheduler>
class Reduction {
  using Accumulators = typename Mainloop::Accumulators;
  using InCluster = ClusterSplit<Accumulators, Mainloop::kConsumerWarps, Mainloop::kStageBytes>;
  using InWorkspace = PieceSums<Accumulators, Mainloop::kWarpsPerTile>;

 public:
  using Barriers = arch::Mbarrier[Mainloop::kConsumerWarps];
  static constexpr int kWorkspaceBytes = Scheduler::kCutsTiles * InWorkspace::kWorkspaceBytes;

  Reduction(const gemm::Arguments& args, const gemm::Schedule& schedule)
      : stream(schedule.stream), in_cluster_(schedule, args.steps(Mainloop::Tile::kK)) {
    require(schedule.cluster_splits == 1 || (!Mainloop::kPingPong && !schedule.tile_counter),
            "this kernel cannot split K in a cluster");
    require(stream.most_parts == 1 || Scheduler::kCutsTiles, "this kernel has no stream-K");
  }

  // The ring's length, after any stages that are set aside for a cluster's sums.
  int stages() const { return in_cluster_.stages; }

  // Whether this block has only a part of the tile's K.
  static TORCHLASS_DEVICE bool is_partial(const Scheduler& scheduler, epilogue::Target target) {
    return is_split(scheduler) || is_piece(target);
  }

  // For each consumer warp of such a block. It returns whether the warp now holds the total, and
  // `target` is then its tile.
  TORCHLASS_DEVICE bool meet(Accumulators& d, epilogue::Target& target, const Scheduler& scheduler,
                             char* ring, Barriers& barriers, int warp) const {
    if constexpr (Scheduler::kCutsTiles) {
      if (!is_split(scheduler)) {
        if (!InWorkspace::meet(d, stream, scheduler, scheduler.piece_of(target.batch),
                               arch::warp_index() % Mainloop::kWarpsPerTile))
          return false;
        target.batch = scheduler.plane_of(scheduler.piece_of(target.batch));
        return true;
      }
    }
    return in_cluster_.meet(d, ring, barriers[warp], scheduler, warp);
  }

  // Every thread that is not a consumer calls this when it is done, since `meet` may wait for all.
  TORCHLASS_DEVICE void stand_by() const { in_cluster_.give_up_ring(); }

  gemm::StreamSchedule stream;

 private:
  static TORCHLASS_DEVICE bool is_split(const Scheduler& scheduler) {
    return !Mainloop::kPingPong && scheduler.cluster_splits > 1;
  }
  static TORCHLASS_DEVICE bool is_piece(epilogue::Target target) {
    return Scheduler::kCutsTiles && target.batch < 0;
  }

  InCluster in_cluster_;
};

}  // namespace torchlass::mainloop
