// The Hopper kernel's last warpgroup. One thread draws tiles and fills the ring. The other warps
// sum an operand, if asked to.
#pragma once

#include "torchlass/gemm/hopper_role.h"

namespace torchlass::gemm {

template <class T>
class HopperProducer : HopperRole<T> {
  using Role = HopperRole<T>;
  using Role::params_, Role::scheduler_, Role::shared_, Role::control_;
  using Role::stage, Role::wait_for_assignment, Role::rank_to_release;
  using typename Role::Assignment, typename Role::Cursor;
  using LoaderA = typename T::LoaderA;
  using LoaderB = typename T::LoaderB;

 public:
  using Role::Role;

  // `warp` counts from the warpgroup's first.
  TORCHLASS_DEVICE void run(int warp) const {
    if (warp == 0) {
      if (arch::elect_one()) T::with_layouts(params_, [&](auto a, auto b) { produce(a, b); });
    } else if constexpr (T::kSumsOperand) {
      if (params_.sums.destination)
        params_.sums.of_b ? sum_operand<LoaderB>(LoaderA::kBytes, warp - 1)
                          : sum_operand<LoaderA>(0, warp - 1);
    }
    __syncwarp();
    // The meeting inside the reduction counts these threads too.
    if (scheduler_.cluster_splits > 1) arch::cluster_sync();
  }

 private:
  template <class TileA, class TileB>
  TORCHLASS_DEVICE void produce(TileA, TileB) const {
    const Seat seat = scheduler_.seats[arch::cluster_rank()];
    WorkQueue queue(control_.mailbox, params_.tile_counter, scheduler_.units,
                    scheduler_.cluster_size());

    // A fixed first tile can be worked out, and prefetched, while the previous kernel ends.
    if (params_.tile_counter) arch::wait_for_previous_kernel();
    bool first = true;
    Cursor cursor;
    for (int unit; (unit = queue.next()) < scheduler_.units; first = false) {
      const WorkTile work = scheduler_.work(unit, seat);
      const typename LoaderA::template Stream<TileA> a(params_.a, seat.col, seat.sharing_a,
                                                       work.batch, work.origin.row);
      const typename LoaderB::template Stream<TileB> b(params_.b, seat.row, seat.sharing_b,
                                                       work.batch, work.origin.col);
      if (first) {
        const int steps = smaller(work.steps, larger(params_.prefetch_a, params_.prefetch_b));
        TORCHLASS_NO_UNROLL
        for (int step = 0; step < steps; ++step) {
          if (step < params_.prefetch_a) a.prefetch(work.first_step + step);
          if (step < params_.prefetch_b) b.prefetch(work.first_step + step);
        }
        arch::wait_for_previous_kernel();
      }

      control_.pipeline.wait_empty(cursor);
      control_.assignments[cursor.stage] = {work.origin, work.output_plane,
                                            T::kProducts * work.steps};
      a.with_multicast([&](auto multicast_a) {
        b.with_multicast(
            [&](auto multicast_b) { load_tile(a, multicast_a, b, multicast_b, work, cursor); });
      });
    }
    control_.pipeline.wait_empty(cursor);
    control_.assignments[cursor.stage].steps = 0;
    control_.pipeline.full[cursor.stage].arrive_expecting(0);

    // An arrival that finds its block gone is a fault, so wait for the last ones from the peers. A
    // relaxed cluster barrier would not do: it can overtake them.
    TORCHLASS_NO_UNROLL
    for (int i = 1; i < T::kStages && scheduler_.blocks_per_split() > 1; ++i) {
      ++cursor;
      control_.pipeline.wait_empty(cursor);
    }
    queue.close();
  }

  // A small tile goes at this one thread's pace, so the loop has no branch between its loads.
  TORCHLASS_DEVICE void load_tile(const auto& a, auto multicast_a, const auto& b, auto multicast_b,
                                  const WorkTile& work, Cursor& cursor) const {
    const int steps = T::kProducts * work.steps;
    const int admit_at = params_.admit_next_steps ? larger(steps - params_.admit_next_steps, 0) : 0;
    TORCHLASS_NO_UNROLL
    for (int step = 0; step < steps; ++step, ++cursor) {
      control_.pipeline.wait_empty(cursor);
      arch::Mbarrier& full = control_.pipeline.full[cursor.stage];
      const int product = T::kProducts > 1 && step >= work.steps;
      const int k_tile = work.first_step + step - product * work.steps;
      full.arrive_expecting(a.bytes() + b.bytes());
      a.load(multicast_a, stage(cursor), full, product, k_tile);
      b.load(multicast_b, stage(cursor) + LoaderA::kBytes, full, product, k_tile);
      if (step == admit_at) arch::admit_next_kernel();
    }
  }

  template <class Loader>
  TORCHLASS_DEVICE void sum_operand(int offset_in_stage, int warp) const {
    using Summer = OperandSummer<typename T::Element, typename Loader::template Tile<Major::kMN>,
                                 T::kSummingWarps>;
    const int release_to = rank_to_release();
    arch::wait_for_previous_kernel();
    for (Cursor cursor;;) {
      const Assignment work = wait_for_assignment(cursor);
      if (work.steps == 0) return;
      Summer summer(params_.sums, work.origin, warp);
      TORCHLASS_NO_UNROLL
      for (int step = 0; step < work.steps; ++step, ++cursor) {
        control_.pipeline.wait_full(cursor);
        summer.add(stage(cursor) + offset_in_stage, arch::lane_index());
        // These reads may still be under way, and any sharer's TMA refills the stage.
        arch::fence_async_proxy();
        __syncwarp();
        if (release_to >= 0) control_.pipeline.empty[cursor.stage].release_to_block(release_to);
      }
      summer.store(work.output_plane * scheduler_.cluster_splits + this->own_split(),
                   arch::lane_index());
    }
  }
};

}  // namespace torchlass::gemm
