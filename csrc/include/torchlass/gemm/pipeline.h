#pragma once

#include "torchlass/arch/mbarrier.h"
#include "torchlass/arch/thread.h"

namespace torchlass::gemm {

// A place in a ring of stages. The phase flips on each lap, and is never reset between tiles.
template <int kStages>
struct RingCursor {
  int stage = 0, phase = 0;

  TORCHLASS_HOST_DEVICE void operator++() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }
};

// The barriers between a block's producer and the consumers of every block that it multicasts to.
template <int kStages>
struct Pipeline {
  using Cursor = RingCursor<kStages>;

  arch::Mbarrier full[kStages], empty[kStages];

  // For one thread. Spread over lanes, each initialisation would get a slow fence of its own.
  TORCHLASS_DEVICE void init(int consumer_warps) {
    TORCHLASS_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(1);
      empty[stage].init(consumer_warps);
    }
  }

  // Waiting for the phase before the first passes at once, which suits the empty ring.
  TORCHLASS_DEVICE void wait_empty(Cursor at) {
    empty[at.stage].acquire_from_cluster(at.phase ^ 1);
  }
  TORCHLASS_DEVICE void wait_full(Cursor at) { full[at.stage].wait(at.phase); }
};

// Makes two consumers use the tensor cores in turn, consumer 0 first. A named barrier would do, but
// ptxas moves a consumer's other work past one, and racecheck misreads it.
class Turns {
 public:
  TORCHLASS_DEVICE void init(int warps_per_consumer) {
    for (arch::Mbarrier& issued : issued_) issued.init(warps_per_consumer);
  }

  // `taken` counts the consumer's earlier turns.
  TORCHLASS_DEVICE void take(int consumer, int taken) {
    issued_[1 - consumer].wait((taken + 1 - consumer) & 1);
  }

  // For one lane of each warp.
  TORCHLASS_DEVICE void pass(int consumer) { issued_[consumer].arrive(); }

 private:
  arch::Mbarrier issued_[2];
};

}  // namespace torchlass::gemm
