// The Hopper kernel's other warpgroups, which multiply tiles and run the epilogue.
#pragma once

#include "torchlass/gemm/hopper_role.h"

namespace torchlass::gemm {

template <class T>
class HopperConsumer : HopperRole<T> {
  using Role = HopperRole<T>;
  using Role::params_, Role::scheduler_, Role::shared_, Role::control_;
  using Role::stage, Role::wait_for_assignment, Role::rank_to_release, Role::release;
  using typename Role::Assignment, typename Role::Cursor;
  using LoaderA = typename T::LoaderA;
  using LoaderB = typename T::LoaderB;
  using Accumulators = typename T::Accumulators;
  using Mma = typename T::Mma;

 public:
  using Role::Role;

  TORCHLASS_DEVICE void run(int warp) {
    if constexpr (T::kFloat) {
      run_floats(warp);
    } else {
      run_halves(warp);
    }
  }

 private:
  struct Tile {
    Cursor cursor;
    // Where the warp's accumulators start in the output.
    Coord origin;
    int plane, steps;
  };

  TORCHLASS_DEVICE void run_halves(int warp) {
    typename T::Epilogue epilogue(params_.epilogue, shared_.staging, warp, control_.sources);
    typename T::Staged& staged = epilogue.narrow();
    typename T::Staged::Backlog backlog;
    const auto flush_backlog = [&] {
      TORCHLASS_NO_UNROLL
      while (T::kDefersStores && backlog.left > 0) staged.store_next(backlog);
    };
    Accumulators d;

    staged.set_up();
    arch::wait_for_previous_kernel();
    for (Tile tile; next_tile(tile, warp);) {
      staged.prefetch_vectors(tile.origin);
      if (scheduler_.cluster_splits == 1) staged.request_sources(tile.plane, tile.origin);
      // Ping-pong can afford to wait for its sources, and prefetches would delay its operands.
      if (!T::kPingPong) staged.prefetch_sources(tile.plane, tile.origin);

      multiply_from_shared(d, tile.cursor, tile.steps, warp, [&](int step) {
        if (T::kDefersStores && backlog.left > 0 && step % 2 == 0) staged.store_next(backlog);
      });
      if (!T::kPingPong && scheduler_.cluster_splits > 1) {
        if (!sum_splits(d, warp)) break;
        staged.request_sources(tile.plane, tile.origin);
      }
      if constexpr (T::kDefersStores) {
        flush_backlog();
        if (staged.can_defer() && scheduler_.units > arch::cluster_count()) {
          backlog = staged.defer(d, tile.plane, tile.origin);
          continue;
        }
      }
      auto unstacked = warp::unstack_columns<typename Mma::Map, T::kStackedB>(d);
      epilogue(unstacked, tile.plane, tile.origin);
      // Tells the compiler that these registers were free. The next wgmma ignores the accumulators
      // but names them as inputs, which would otherwise leave a functor no room to interleave.
      backlog = {};
      if constexpr (!T::OutputOp::kCheap) d = {};
    }
    flush_backlog();
    staged.finish();
  }

  TORCHLASS_DEVICE void run_floats(int warp) {
    constexpr int kSourceLeadSteps = 4;
    const typename T::Epilogue epilogue(params_.epilogue, shared_.staging, warp);
    arch::wait_for_previous_kernel();
    for (Tile tile; next_tile(tile, warp);) {
      Accumulators d{};
      if constexpr (T::kPingPong) {
        multiply_from_shared(d, tile.cursor, tile.steps, warp, [](int) {});
      } else {
        multiply_through_registers(d, tile.cursor, tile.steps, warp, [&](int steps_left) {
          if (steps_left == kSourceLeadSteps) epilogue.prefetch_sources(tile.plane, tile.origin);
        });
        if (scheduler_.cluster_splits > 1 && !sum_splits(d, warp)) break;
      }
      epilogue(warp::unstack_columns<typename Mma::Map, T::kStackedB>(d), tile.plane, tile.origin);
    }
  }

  // Moves on to this consumer's next tile, if there is one.
  TORCHLASS_DEVICE bool next_tile(Tile& tile, int warp) {
    if (T::kPingPong) {
      tile.cursor = wait_for_turn();
      if (tile.cursor.stage == kFinished) return false;
    }
    const Assignment work = wait_for_assignment(tile.cursor);
    if (work.steps == 0) {
      pass_turn({kFinished});
      return false;
    }
    const unsigned strip = T::kPingPong ? arch::warp_index() : warp;
    const int row = first_row(warp) + strip % arch::kWarpgroupWarps * T::OutputMap::kStripRows;
    tile = {tile.cursor, work.origin + Coord{row, 0}, work.output_plane, work.steps};
    return true;
  }

  static TORCHLASS_DEVICE int first_row(int warp) {
    return T::kPingPong ? 0 : warp / arch::kWarpgroupWarps * (T::OutputTile::kM / T::kConsumers);
  }

  // One group of wgmmas stays in flight, so each step frees the stage before its own.
  template <class EachStep>
  TORCHLASS_DEVICE void multiply_from_shared(Accumulators& d, Cursor& cursor, int steps, int warp,
                                             EachStep each_step) const {
    const int release_to = rank_to_release();
    T::with_layouts(params_, [&]<class TileA, class TileB>(TileA, TileB) {
      const uint32_t ring = arch::shared_address(shared_.ring);
      const uint32_t a = ring + TileA::offset(TileA::stored_at(first_row(warp), 0)),
                     b = ring + LoaderA::kBytes;
      int previous = 0, step = 0;
      const auto multiply_step = [&] {
        control_.pipeline.wait_full(cursor);
        const int offset = cursor.stage * T::kStageBytes;
        Mma::template multiply_async<TileA, TileB>(d, a + offset, b + offset, step > 0);
        arch::wgmma_wait<1>();
        if (step > 0) release(previous, release_to);
        previous = cursor.stage;
        each_step(step++);
        ++cursor;
      };
      if (T::kPeelsFirstStep) multiply_step();
      if (!T::kPeelsFirstStep || steps > 1) {
        TORCHLASS_NO_UNROLL
        do multiply_step();
        while (step < steps);
      }
      pass_turn(cursor);
      arch::wgmma_wait<0>();
      arch::pin_registers<Accumulators::kSize>(&d[0]);
      release(previous, release_to);
    });
  }

  // Each step waits for its own wgmmas, and the other consumer's fill the gap.
  template <class EachStep>
  TORCHLASS_DEVICE void multiply_through_registers(Accumulators& d, Cursor& cursor, int steps,
                                                   int warp, EachStep each_step) {
    using TileB = typename LoaderB::template Tile<Major::kK>;
    const int self = warp / arch::kWarpgroupWarps;
    const auto take_turn = [&] {
      if (T::kTakesTurns) control_.turns.take(self, turns_taken_++);
    };
    const auto end_turn = [&] {
      if (T::kTakesTurns && arch::elect_one()) control_.turns.pass(self);
    };
    LoaderA::with_tile(params_.a.major, [&]<class TileA>(TileA) {
      const int lane = arch::lane_index(), release_to = rank_to_release();
      TORCHLASS_NO_UNROLL
      do {
        each_step(steps);
        control_.pipeline.wait_full(cursor);
        const uint32_t b = arch::shared_address(stage(cursor) + LoaderA::kBytes);
        // A second strip is the second of two stacked operands.
        TORCHLASS_UNROLL
        for (int i = 0; i < Mma::Map::kStrips; ++i) {
          const int row = warp * Mma::Map::kStripRows + i * T::OutputTile::kM;
          Mma::template multiply<TileA, TileB>(&d[i * Mma::Map::kStripRegisters], stage(cursor),
                                               row, b, lane, take_turn, end_turn);
        }
        release(cursor.stage, release_to);
        ++cursor;
      } while (--steps > 0);
    });
  }

  // Returns whether this warp holds its tile's total.
  TORCHLASS_DEVICE bool sum_splits(Accumulators& d, int warp) const {
    return T::Split::reduce(d, shared_.ring, control_.delivered[warp], scheduler_, params_.splits,
                            warp);
  }

  static constexpr int kFinished = -1;

  // In ping-pong, the ring's cursor goes with the turn. Lane 0 passes turns, so it reads and
  // writes.
  TORCHLASS_DEVICE Cursor wait_for_turn() {
    const unsigned warp = arch::warp_index(), self = warp / arch::kWarpgroupWarps;
    const bool is_first = arch::lane_index() == 0;
    control_.turns.take(self, arch::uniform(is_first ? control_.turns_taken[warp]++ : 0));
    const Cursor cursor = is_first ? control_.next_cursor[self] : Cursor{};
    return {arch::uniform(cursor.stage), arch::uniform(cursor.phase)};
  }

  TORCHLASS_DEVICE void pass_turn(Cursor cursor) const {
    if constexpr (T::kPingPong) {
      const int self = arch::uniform(threadIdx.x / arch::kWarpgroupSize);
      if (threadIdx.x % arch::kWarpgroupSize == 0) control_.next_cursor[1 - self] = cursor;
      if (threadIdx.x % kWarpSize == 0) control_.turns.pass(self);
    }
  }

  int turns_taken_ = 0;
};

}  // namespace torchlass::gemm
