// The Hopper kernel's consumer warpgroups, which multiply tiles and run the epilogue.
#pragma once

#include "torchlass/epilogue/persistent.h"
#include "torchlass/gemm/hopper_layout.h"

namespace torchlass::gemm {

template <class H>
class HopperConsumer : public H::Block {
  using Mainloop = typename H::Mainloop;
  using Scheduler = typename H::Scheduler;
  using Cursor = mainloop::Cursor;
  using Block = typename H::Block;
  using Block::params, Block::scheduler, Block::control, Block::ring;

 public:
  TORCHLASS_DEVICE HopperConsumer(const typename H::Params& params, char* memory, int warp)
      : Block(params, memory),
        warp_(warp),
        epilogue_(&params.epilogue[0], memory + params.staging_offset, control.epilogue, warp) {}

  TORCHLASS_DEVICE void run() {
    typename Mainloop::Accumulators d;
    arch::wait_for_previous_kernel();
    for (int steps; (steps = next_tile()) > 0;) {
      Mainloop::multiply(d, params.operands[0], ring, cursor_, steps, warp_, *this);
      if (!is_partial() || completes_tile(d)) {
        auto sums = warp::unstack_columns<typename Mainloop::Mma::Map, Mainloop::kStackedB>(d);
        Mainloop::mend(sums, tile().operands, scheduler, target_);
        epilogue_.run(sums, target_, scheduler.units > arch::cluster_count());
      }
      // The next wgmma ignores the accumulators but names them as inputs, which would leave a
      // functor no registers to interleave its work in.
      if constexpr (!Mainloop::kPingPong && H::Epilogue::kWantsRegisters) d = {};
    }
    epilogue_.finish();
  }

  // The rest of the public part is `mainloop::Consumer`.

  TORCHLASS_DEVICE mainloop::CurrentTile<typename Mainloop::Params> tile() const {
    return {params.operands[target_.segment], target_, scheduler.first_step_of(this->own_split())};
  }

  TORCHLASS_DEVICE mainloop::Turn step_turn() {
    return {control.turns, warp_ / arch::kWarpgroupWarps, turns_taken_};
  }

  TORCHLASS_DEVICE void prepare_epilogue() const {
    if (!is_partial()) epilogue_.request_sources(target_);
    // A piece of stream-K does not know its tile yet. Ping-pong can afford to wait for its sources,
    // and prefetches would delay its operands.
    if (!Scheduler::kCutsTiles || target_.batch >= 0)
      epilogue_.prefetch(target_, !Mainloop::kPingPong);
  }

  TORCHLASS_DEVICE void after_step(int step) { epilogue_.after_step(step); }
  TORCHLASS_DEVICE void after_last_step() const { pass_tile_turn(cursor_); }

 private:
  static constexpr int kFinished = -1;

  TORCHLASS_DEVICE bool is_partial() const { return H::Reduction::is_partial(scheduler, target_); }

  // Adds up the parts of a split K, and returns whether this warp now holds the total.
  TORCHLASS_DEVICE bool completes_tile(typename Mainloop::Accumulators& d) {
    epilogue_.drain();
    if (!params.reduction.meet(d, target_, scheduler, ring.memory, control.reduction, warp_))
      return false;
    epilogue_.request_sources(target_);
    return true;
  }

  // Moves on to this consumer's next tile, and returns its steps: none if there is no more.
  TORCHLASS_DEVICE int next_tile() {
    if (Mainloop::kPingPong) {
      cursor_ = take_tile_turn();
      if (cursor_.stage == kFinished) return 0;
    }
    const auto work = this->wait_for_assignment(cursor_);
    if (work.steps == 0) pass_tile_turn({kFinished});
    const unsigned strip = Mainloop::kPingPong ? arch::warp_index() : warp_;
    const int row = Mainloop::first_row(warp_) +
                    strip % arch::kWarpgroupWarps * Mainloop::OutputMap::kStripRows;
    target_ = {Scheduler::segment_of(work.output_plane), Scheduler::batch_of(work.output_plane),
               work.origin + Coord{row, 0}};
    return work.steps;
  }

  // Waits for this consumer's turn in ping-pong, and returns the ring's cursor, which comes with
  // it. Only lane 0 reads that, since its arrival is what lets the other consumer write it again.
  TORCHLASS_DEVICE Cursor take_tile_turn() const {
    const unsigned warp = arch::warp_index(), self = warp / arch::kWarpgroupWarps;
    const bool is_first = arch::lane_index() == 0;
    control.turns.take(self, arch::uniform(is_first ? control.turns_taken[warp]++ : 0));
    const Cursor cursor = is_first ? control.next_cursor[self] : Cursor{};
    return {arch::uniform(cursor.stage), arch::uniform(cursor.phase)};
  }

  TORCHLASS_DEVICE void pass_tile_turn(Cursor cursor) const {
    if constexpr (Mainloop::kPingPong) {
      const int self = arch::uniform(threadIdx.x / arch::kWarpgroupSize);
      if (threadIdx.x % arch::kWarpgroupSize == 0) control.next_cursor[1 - self] = cursor;
      if (threadIdx.x % kWarpSize == 0) control.turns.pass(self);
    }
  }

  int warp_, turns_taken_ = 0;
  Cursor cursor_;
  epilogue::Target target_;
  typename H::Epilogue epilogue_;
};

}  // namespace torchlass::gemm
