// The ring of stages between a block's producer and the consumers of every block that it multicasts
// to. Each launch chooses its length, since the epilogue's slots share the memory.
#pragma once

#include "torchlass/arch/mbarrier.h"
#include "torchlass/arch/thread.h"

namespace torchlass::mainloop {

// A place in the ring. The phase flips on each lap, and is never reset between tiles.
struct Cursor {
  int stage = 0, phase = 0;

  TORCHLASS_HOST_DEVICE void advance(int stages) {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
};

template <int kMaxStages>
struct RingBarriers {
  arch::Mbarrier full[kMaxStages], empty[kMaxStages];

  // For one thread. Spread over lanes, each initialisation would get a slow fence of its own.
  TORCHLASS_DEVICE void init(int writers, int reading_warps) {
    TORCHLASS_UNROLL
    for (int stage = 0; stage < kMaxStages; ++stage) {
      full[stage].init(writers);
      empty[stage].init(reading_warps);
    }
  }
};

template <int kMaxStages, int kStageBytes>
struct Ring {
  RingBarriers<kMaxStages>& barriers;
  char* memory;
  const int& stages;

  TORCHLASS_DEVICE char* stage(Cursor at) const { return memory + at.stage * kStageBytes; }
  TORCHLASS_DEVICE void advance(Cursor& at) const { at.advance(stages); }
  TORCHLASS_DEVICE void wait_full(Cursor at) const { barriers.full[at.stage].wait(at.phase); }

  // Waiting for the phase before the first passes at once, which suits the empty ring.
  TORCHLASS_DEVICE void wait_empty(Cursor at) const {
    barriers.empty[at.stage].acquire_from_cluster(at.phase ^ 1);
  }

  // Each lane tells one block, or none if `rank` is negative, that the warp's reads are over.
  TORCHLASS_DEVICE void release(int stage, int rank) const {
    if (rank >= 0) barriers.empty[stage].arrive_in_block(rank);
  }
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

// One warp's handle on its block's Turns.
struct Turn {
  Turns& turns;
  int consumer;
  int& taken;

  TORCHLASS_DEVICE void take() const { turns.take(consumer, taken++); }
  TORCHLASS_DEVICE void pass() const {
    if (arch::elect_one()) turns.pass(consumer);
  }
};

}  // namespace torchlass::mainloop
