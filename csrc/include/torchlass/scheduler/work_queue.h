#pragma once

#include "torchlass/arch/mbarrier.h"
#include "torchlass/core/shape.h"

namespace torchlass::scheduler {

// Hands a persistent cluster its units. One thread in each block calls `next`.
//
// With no counter, clusters stride through the units. With one, the first block draws each unit and
// posts it to the others, so that a cluster that starts late, behind another stream's kernel, finds
// the work done. The mailbox passes between blocks both ways, so both barriers have cluster scope:
//   posted     the first block's write happens before the other's read;
//   collected  that read happens before the first block's next write.
class WorkQueue {
 public:
  struct Mailbox {
    arch::Mbarrier posted, collected;
    int unit;

    TORCHLASS_DEVICE void init(int cluster_size) {
      posted.init(1);
      collected.init(larger(cluster_size - 1, 1));
    }
  };

  TORCHLASS_DEVICE WorkQueue(Mailbox& mailbox, unsigned* counter, int units, int cluster_size)
      : mailbox_(mailbox), counter_(counter), units_(units), cluster_size_(cluster_size) {}

  // A value of `units` or more means that there is no more work.
  TORCHLASS_DEVICE int next() {
    const int turn = turns_++;
    if (!counter_) return arch::cluster_index() + turn * arch::cluster_count();

    if (arch::cluster_rank() > 0) {
      mailbox_.posted.arrive_expecting(sizeof(int));
      mailbox_.posted.acquire_from_cluster(turn % 2);
      const int unit = mailbox_.unit;
      mailbox_.collected.release_to_block(0);
      return unit;
    }
    const int unit = turn == 0 ? draw() : ticket_;
    if (cluster_size_ > 1) mailbox_.collected.acquire_from_cluster(turn % 2 ^ 1);
    TORCHLASS_NO_UNROLL
    for (int rank = 1; rank < cluster_size_; ++rank)
      mailbox_.posted.send_to_block(rank, &mailbox_.unit, unit);
    // Drawn a tile ahead, so that the loads never wait for it.
    if (unit < units_) ticket_ = draw();
    return unit;
  }

  TORCHLASS_DEVICE bool is_at_first_unit() const { return turns_ == 1; }

  // Waits until the last unit has been collected.
  TORCHLASS_DEVICE void close() const {
    if (counter_ && cluster_size_ > 1 && arch::cluster_rank() == 0)
      mailbox_.collected.wait(turns_ % 2 ^ 1);
  }

 private:
  // Every cluster draws one blank, and the last blank wraps the counter back to zero.
  TORCHLASS_DEVICE int draw() { return atomicInc(counter_, units_ + arch::cluster_count() - 1); }

  Mailbox& mailbox_;
  unsigned* counter_;
  int units_, cluster_size_, turns_ = 0, ticket_ = 0;
};

}  // namespace torchlass::scheduler
