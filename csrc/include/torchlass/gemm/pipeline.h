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
  TORCHLASS_DEVICE void wait_empty(Cursor at) { empty[at.stage].wait(at.phase ^ 1); }
  TORCHLASS_DEVICE void wait_full(Cursor at) { full[at.stage].wait(at.phase); }
};

// Makes two consumers use the tensor cores in turn, so that they do not also pause together. It is
// not a named barrier, past which ptxas would move a consumer's other work into its turn.
template <bool kEnabled>
class Turns {
 public:
  TORCHLASS_DEVICE Turns(arch::Mbarrier* issued, int consumer)
      : issued_(issued), self_(consumer), parity_(1 - consumer) {}

  TORCHLASS_DEVICE void take() {
    if (kEnabled) issued_[1 - self_].wait(parity_);
    parity_ ^= 1;
  }

  TORCHLASS_DEVICE void pass() const {
    if (kEnabled && arch::elect_one()) issued_[self_].arrive();
  }

 private:
  arch::Mbarrier* issued_;
  int self_, parity_;
};

}  // namespace torchlass::gemm
