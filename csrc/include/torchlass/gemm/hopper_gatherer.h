// The producer's spare warps, where an operand is gathered. They take the ring's stages in turn.
#pragma once

#include "torchlass/gemm/hopper_layout.h"

namespace torchlass::gemm {

template <class H>
class HopperGatherer : H::Block {
  using Mainloop = typename H::Mainloop;
  using Block = typename H::Block;
  using Block::params, Block::scheduler, Block::control, Block::ring;
  static constexpr bool kOfB = Mainloop::LoaderB::kGathers;
  using Loader = std::conditional_t<kOfB, typename Mainloop::LoaderB, typename Mainloop::LoaderA>;

 public:
  TORCHLASS_DEVICE explicit HopperGatherer(const Block& block) : Block(block) {}

  // A tile's assignment comes too late, with its first stage, so each warp finds the tiles itself.
  TORCHLASS_DEVICE void run(int warp) const {
    scheduler::WorkQueue queue(control.mailbox, nullptr, scheduler.units, scheduler.cluster_size());
    typename H::Scheduler::Progress progress{};
    mainloop::Cursor cursor{warp};
    arch::wait_for_previous_kernel();
    int step = warp;
    for (int unit; scheduler.reach(unit = queue.next(), progress);) {
      const auto work = scheduler.work(unit, scheduler.seats[arch::cluster_rank()], progress);
      TORCHLASS_NO_UNROLL
      for (; step < work.steps; step += H::kSpareWarps) {
        const typename Loader::Copy copy(operand(), work.batch,
                                         kOfB ? work.origin.col : work.origin.row,
                                         step * Mainloop::Tile::kK + work.shift);
        claim(cursor);
        copy.start(ring.stage(cursor) + kOfB * Mainloop::LoaderA::kBytes);
        arch::cp_async_wait<0>();
        arch::fence_async_proxy();
        deliver(cursor);
        TORCHLASS_UNROLL
        for (int i = 0; i < H::kSpareWarps; ++i) ring.advance(cursor);
      }
      step -= work.steps;
    }
    // The stage that ends the kernel counts an arrival from here too.
    if (step == 0) claim(cursor), deliver(cursor);
  }

 private:
  TORCHLASS_DEVICE const auto& operand() const {
    if constexpr (kOfB) {
      return params.operands[0].b;
    } else {
      return params.operands[0].a;
    }
  }

  // A warp that skips stages could take the lap before last for the last one, since only the parity
  // shows. But the producer has seen that lap end if it has filled the stage since.
  TORCHLASS_DEVICE void claim(mainloop::Cursor at) const {
    ring.wait_full({at.stage, at.phase ^ 1});
    ring.wait_empty(at);
  }

  TORCHLASS_DEVICE void deliver(mainloop::Cursor at) const {
    __syncwarp();
    if (arch::lane_index() == 0) control.ring.full[at.stage].arrive();
  }
};

}  // namespace torchlass::gemm
