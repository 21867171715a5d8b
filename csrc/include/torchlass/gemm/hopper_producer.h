// The Hopper kernel's last warpgroup. One thread draws tiles and fills the ring. The other warps
// gather an operand, or sum one if asked to.
#pragma once

#include "torchlass/gemm/hopper_gatherer.h"
#include "torchlass/gemm/hopper_layout.h"

namespace torchlass::gemm {

template <class H>
class HopperProducer : H::Block {
  using Mainloop = typename H::Mainloop;
  using LoaderA = typename Mainloop::LoaderA;
  using LoaderB = typename Mainloop::LoaderB;
  using Cursor = mainloop::Cursor;
  using WorkTile = scheduler::WorkTile;
  using Seat = scheduler::Seat;
  using WorkQueue = scheduler::WorkQueue;
  using Block = typename H::Block;
  using Block::params, Block::scheduler, Block::control, Block::ring;
  // A small tile goes at this one thread's pace, so its loop has no branch between its loads.
  static constexpr bool kIsSmall =
      Mainloop::Tile::kM * Mainloop::Tile::kN < 128 * 128 && sizeof(typename LoaderA::Element) <= 2;

 public:
  using Block::Block;

  // `warp` counts from the warpgroup's first.
  TORCHLASS_DEVICE void run(int warp) const {
    if (warp == 0) {
      if (arch::elect_one()) produce();
    } else if constexpr (Mainloop::kGatheringWarps > 0) {
      if (warp <= Mainloop::kGatheringWarps) HopperGatherer<H>(*this).run(warp - 1);
    } else if constexpr (Mainloop::kSumsOperand) {
      if (params.sums.destination)
        params.sums.of_b ? sum_operand<LoaderB>(LoaderA::kBytes, warp - 1)
                         : sum_operand<LoaderA>(0, warp - 1);
    }
    __syncwarp();
    params.reduction.stand_by();
  }

 private:
  // The segments along K, which are the same for all outputs side by side.
  TORCHLASS_DEVICE const auto& segments() const { return params.operands[0].segments; }

  TORCHLASS_DEVICE void produce() const {
    WorkQueue queue(control.mailbox, params.tile_counter, scheduler.count_units(),
                    scheduler.cluster_size());

    // A fixed first tile can be worked out, and prefetched, while the previous kernel ends.
    if (params.tile_counter || H::Scheduler::kReadsMemory) arch::wait_for_previous_kernel();
    Cursor cursor;
    typename H::Scheduler::Progress progress{};
    for (int unit = -1;
         scheduler.continues(unit) || scheduler.reach(unit = queue.next(), progress);) {
      // Read for each tile, since this thread has few registers to keep it in.
      const Seat seat = scheduler.seats[arch::opaque_copy(arch::cluster_rank())];
      const WorkTile work = scheduler.work(unit, seat, progress);
      const auto& operands = params.operands[scheduler.segment_of(work.output_plane)];
      const typename LoaderA::Stream a(operands.a, seat.col, seat.sharing_a, work.batch,
                                       work.origin.row);
      const typename LoaderB::Stream b(operands.b, seat.row, seat.sharing_b, work.batch,
                                       work.origin.col);
      if (queue.is_at_first_unit() && !H::Scheduler::kReadsMemory) {
        const int steps = smaller(work.steps, larger(params.prefetch_a, params.prefetch_b));
        TORCHLASS_NO_UNROLL
        for (int step = 0; step < steps; ++step) {
          const auto [segment, k_tile] = segments().locate(work.first_step + step);
          if (step < params.prefetch_a) a.prefetch(segment, k_tile);
          if (step < params.prefetch_b) b.prefetch(segment, k_tile);
        }
      }

      ring.wait_empty(cursor);
      control.assignments[cursor.stage] = {work.origin, work.output_plane, work.steps};
      a.template with_form<kIsSmall>([&](auto form_a) {
        b.template with_form<kIsSmall>(
            [&](auto form_b) { load_tile(a, form_a, b, form_b, work, cursor); });
      });
    }
    ring.wait_empty(cursor);
    control.assignments[cursor.stage].steps = 0;
    control.ring.full[cursor.stage].arrive_expecting(0);

    // An arrival that finds its block gone is a fault, so wait for the last ones from the peers. A
    // relaxed cluster barrier would not do: it can overtake them.
    TORCHLASS_NO_UNROLL
    for (int i = 1; i < params.stages && scheduler.blocks_per_split() > 1; ++i) {
      ring.advance(cursor);
      ring.wait_empty(cursor);
    }
    queue.close();
  }

  TORCHLASS_DEVICE void load_tile(const auto& a, auto form_a, const auto& b, auto form_b,
                                  const WorkTile& work, Cursor& cursor) const {
    const int end = work.first_step + work.steps;
    const int admit_at = params.admit_next_steps
                             ? larger(end - params.admit_next_steps, work.first_step)
                             : work.first_step;
    // As late as can be, since all that follows it adds to a launch's time.
    arch::wait_for_previous_kernel();
    TORCHLASS_NO_UNROLL
    for (int step = work.first_step; step < end; ++step, ring.advance(cursor)) {
      ring.wait_empty(cursor);
      arch::Mbarrier& full = control.ring.full[cursor.stage];
      const auto [segment, k_tile] = segments().locate(step);
      full.arrive_expecting(a.bytes() + b.bytes());
      a.load(form_a, ring.stage(cursor), full, segment, k_tile, work.shift);
      b.load(form_b, ring.stage(cursor) + LoaderA::kBytes, full, segment, k_tile, work.shift);
      if (step == admit_at) arch::admit_next_kernel();
    }
  }

  template <class Loader>
  TORCHLASS_DEVICE void sum_operand(int offset_in_stage, int warp) const {
    using Summer =
        mainloop::OperandSummer<typename Loader::Element,
                                typename Loader::template Tile<Major::kMN>, H::kSpareWarps>;
    const int release_to = this->rank_to_release();
    arch::wait_for_previous_kernel();
    for (Cursor cursor;;) {
      const auto work = this->wait_for_assignment(cursor);
      if (work.steps == 0) return;
      Summer summer(params.sums, work.origin, warp);
      TORCHLASS_NO_UNROLL
      for (int step = 0; step < work.steps; ++step, ring.advance(cursor)) {
        ring.wait_full(cursor);
        summer.add(ring.stage(cursor) + offset_in_stage, arch::lane_index());
        // These reads may still be under way, and any sharer's TMA refills the stage.
        arch::fence_async_proxy();
        __syncwarp();
        if (release_to >= 0) control.ring.empty[cursor.stage].release_to_block(release_to);
      }
      summer.store(scheduler.share_of(work.output_plane, this->own_split()), arch::lane_index(),
                   params.reduction.stream.most_parts);
    }
  }
};

}  // namespace torchlass::gemm
