#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/scheduler/dense.h"

namespace torchlass::scheduler {

// Dense, unless an earlier kernel has found that the launch is not needed. The host can then queue
// a repair for a rare case without waiting to learn whether it came up.
class Skippable : public Dense {
 public:
  Skippable(const gemm::Arguments& args, const gemm::Schedule& schedule, Coord tile, int tile_depth,
            bool swap)
      : Dense(args, schedule, tile, tile_depth, swap), is_needed_(args.is_needed) {
    require(args.a.view.batches * schedule.slices == 1, "this kernel has no batches");
  }

  // A constant frees the register that these kernels would spill.
  static TORCHLASS_HOST_DEVICE int batch_of(int) { return 0; }

  TORCHLASS_DEVICE bool is_skipped() const {
    if (!is_needed_) return false;
    arch::wait_for_previous_kernel();
    return !*is_needed_;
  }

 private:
  const volatile bool* is_needed_;
};

}  // namespace torchlass::scheduler
