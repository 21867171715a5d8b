#pragma once

#include "torchlass/gemm/hopper_traits.h"

namespace torchlass::gemm {

// What every warp of the Hopper kernel knows of its block and of the ring.
template <class T>
struct HopperRole {
  using Cursor = typename T::Cursor;
  using Assignment = typename T::Assignment;

  TORCHLASS_DEVICE HopperRole(const typename T::Params& params, typename T::Shared& shared)
      : params_(params), scheduler_(params.scheduler), shared_(shared), control_(shared.control) {}

 protected:
  TORCHLASS_DEVICE char* stage(Cursor cursor) const {
    return shared_.ring + cursor.stage * T::kStageBytes;
  }

  TORCHLASS_DEVICE int own_split() const { return scheduler_.seats[arch::cluster_rank()].split; }

  // Lane 0 reads for the warp, since its arrival is what lets the producer write there again.
  TORCHLASS_DEVICE Assignment wait_for_assignment(Cursor cursor) const {
    control_.pipeline.wait_full(cursor);
    Assignment work{};
    if (arch::lane_index() == 0) work = control_.assignments[cursor.stage];
    return {{arch::uniform(work.origin.row), arch::uniform(work.origin.col)},
            arch::uniform(work.output_plane),
            arch::uniform(work.steps)};
  }

  // A lane tells each block that shares these loads when the warp is done with a stage. Lane 0
  // tells its own.
  TORCHLASS_DEVICE int rank_to_release() const {
    const int lane = arch::lane_index(), sharers = scheduler_.blocks_per_split();
    const int rank = arch::cluster_rank() + lane, end = (own_split() + 1) * sharers;
    return lane >= sharers ? -1 : rank < end ? rank : rank - sharers;
  }

  TORCHLASS_DEVICE void release(int stage, int rank) const {
    if (rank >= 0) control_.pipeline.empty[stage].arrive_in_block(rank);
  }

  const typename T::Params& params_;
  const TileScheduler& scheduler_;
  typename T::Shared& shared_;
  typename T::Control& control_;
};

}  // namespace torchlass::gemm
