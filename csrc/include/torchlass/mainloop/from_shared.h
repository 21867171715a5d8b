#pragma once

#include "torchlass/mainloop/tiling.h"

namespace torchlass::mainloop {

// wgmma reads both operands from shared memory. One group of them stays in flight, so each step
// frees the stage before its own.
template <class Config, class By = Loaders<>>
struct FromShared
    : Tiling<Config, arch::Wgmma<typename Config::ElementB, Config::Tile::kN>, 1, By> {
  using T = typename FromShared::Tiling;
  static_assert(std::is_same_v<typename Config::ElementA, typename Config::ElementB>);
  static_assert(T::kStackedA == 1 || T::kWarpsPerTile == arch::kWarpgroupWarps);
  static constexpr bool kTakesTurns = false;

  // The first stage must be full already, as it is when the tile's assignment has come.
  static TORCHLASS_DEVICE void multiply(typename T::Accumulators& d,
                                        const typename T::Params& params, typename T::Ring ring,
                                        Cursor& cursor, int steps, int warp,
                                        StepObserver auto& consumer) {
    const int release_to = consumer.rank_to_release();
    const uint32_t first_stage = arch::shared_address(ring.memory);
    const auto issue = [&]<class TileA, class TileB>(TileA, TileB, bool accumulate) {
      const uint32_t stage = first_stage + cursor.stage * T::kStageBytes;
      const uint32_t a = stage + TileA::offset(TileA::stored_at(T::first_row(warp), 0));
      // cp.async writes through the generic proxy. Its threads do not wait for their copies, so the
      // fence has to come on this side of the stage's barrier.
      if constexpr (T::kGatheringWarps > 0) arch::fence_async_proxy();
      T::Mma::template multiply_async<TileA, TileB>(d, a, stage + T::LoaderA::kBytes, accumulate);
    };
    // The tensor cores wait for the first step, so that comes before all else. As a step of its own
    // it also frees the accumulators without zeroing them.
    int previous = cursor.stage, step = 1;
    T::with_layouts(params, [&](auto tile_a, auto tile_b) { issue(tile_a, tile_b, false); });
    ring.advance(cursor);
    consumer.prepare_epilogue();
    if (steps > 1) {
      T::with_layouts(params, [&](auto tile_a, auto tile_b) {
        TORCHLASS_NO_UNROLL
        do {
          ring.wait_full(cursor);
          issue(tile_a, tile_b, true);
          arch::wgmma_wait<1>();
          ring.release(previous, release_to);
          previous = cursor.stage;
          consumer.after_step(step);
          ring.advance(cursor);
        } while (++step < steps);
      });
    }
    consumer.after_last_step();
    arch::wgmma_wait<0>();
    arch::pin_registers<T::Accumulators::kSize>(&d[0]);
    ring.release(previous, release_to);
  }
};

}  // namespace torchlass::mainloop
