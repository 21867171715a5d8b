// The producer's spare warps, where an operand is gathered. Each copies its rows of every stage.
#pragma once

#include "torchlass/gemm/hopper_layout.h"

namespace torchlass::gemm {

template <class H>
class HopperGatherer : H::Block {
  using Mainloop = typename H::Mainloop;
  using Block = typename H::Block;
  using Block::params, Block::scheduler, Block::control, Block::ring;
  static constexpr bool kOfB = Mainloop::LoaderB::kGatheringWarps > 0;
  using Loader = std::conditional_t<kOfB, typename Mainloop::LoaderB, typename Mainloop::LoaderA>;

 public:
  TORCHLASS_DEVICE explicit HopperGatherer(const Block& block) : Block(block) {}

  // A tile's assignment comes too late, with its first stage, so each warp finds the tiles itself.
  TORCHLASS_DEVICE void run(int warp) const {
    scheduler::WorkQueue queue(control.mailbox, nullptr, scheduler.units, scheduler.cluster_size());
    typename H::Scheduler::Progress progress{};
    mainloop::Cursor cursor;
    arch::wait_for_previous_kernel();
    for (int unit; scheduler.reach(unit = queue.next(), progress);) {
      const auto work = scheduler.work(unit, scheduler.seats[arch::cluster_rank()], progress);
      const typename Loader::Copier copier(operand(), warp,
                                           kOfB ? work.origin.col : work.origin.row);
      TORCHLASS_NO_UNROLL
      for (int step = 0; step < work.steps; ++step, ring.advance(cursor)) {
        ring.wait_empty(cursor);
        copier.start_step(step, ring.stage(cursor) + kOfB * Mainloop::LoaderA::kBytes);
        control.ring.full[cursor.stage].arrive_after_copies();
      }
    }
    // The stage that ends the kernel counts these threads too.
    ring.wait_empty(cursor);
    control.ring.full[cursor.stage].arrive();
    arch::cp_async_commit();
    arch::cp_async_wait<0>();
  }

 private:
  TORCHLASS_DEVICE const auto& operand() const {
    if constexpr (kOfB) {
      return params.operands[0].b;
    } else {
      return params.operands[0].a;
    }
  }
};

}  // namespace torchlass::gemm
