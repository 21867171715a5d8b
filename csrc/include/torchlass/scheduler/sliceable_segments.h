#pragma once

#include "torchlass/scheduler/side_by_side.h"

namespace torchlass::scheduler {

// SideBySide along N, in which a lone segment may split K through a workspace. A tile's plane is
// then its slice of K, and not its segment.
template <int kMaxSegments>
class SliceableSegments : public SideBySide<kMaxSegments> {
  using Base = SideBySide<kMaxSegments>;

 public:
  SliceableSegments(const gemm::Arguments& args, const gemm::Schedule& schedule, Coord tile,
                    int tile_depth, bool swap)
      : Base(Base::starts_of(args, schedule, tile, swap), args, schedule, tile, tile_depth, swap),
        is_sliced_(schedule.slices > 1) {
    require(!(is_sliced_ && args.beside), "only a lone segment can split K through a workspace");
  }

  TORCHLASS_HOST_DEVICE int segment_of(int plane) const { return is_sliced_ ? 0 : plane; }
  TORCHLASS_HOST_DEVICE int batch_of(int plane) const { return is_sliced_ ? plane : 0; }

 private:
  bool is_sliced_;
};

}  // namespace torchlass::scheduler
