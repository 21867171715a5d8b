#pragma once

#include "torchlass/mainloop/tiling.h"
#include "torchlass/warp/float_tensor_op.h"

namespace torchlass::mainloop {

template <class Config, class Wgmma = arch::Wgmma<typename Config::ElementB, Config::Tile::kN>>
using FloatTiling =
    std::conditional_t<std::is_same_v<typename Config::ElementA, float32>,
                       Tiling<Config, warp::InPieces<Wgmma, Config::kSwap>, kPieces>,
                       Tiling<Config, warp::ThroughRegisters<Wgmma>>>;

// For float32 and TF32. wgmma reads floats from shared memory only if they are K-major, and cannot
// split them, so A passes through registers. Each step waits for its own wgmmas, and the other
// consumer's fill the gap.
template <class Config>
struct ThroughRegisters : FloatTiling<Config> {
  using T = FloatTiling<Config>;
  static_assert(!T::kPingPong && Config::Tile::kK == gemm::kFloatDepth);
  static constexpr bool kTakesTurns = T::kConsumers == 2;

  static TORCHLASS_DEVICE void multiply(typename T::Accumulators& d,
                                        const typename T::Params& params, typename T::Ring ring,
                                        Cursor& cursor, int steps, int warp, auto& consumer) {
    using Map = typename T::Mma::Map;
    const auto take_turn = [&] {
      if (kTakesTurns) consumer.take_step_turn();
    };
    const auto pass_turn = [&] {
      if (kTakesTurns) consumer.pass_step_turn();
    };
    consumer.prepare_epilogue();
    d = {};
    T::with_layouts(params, [&]<class TileA, class TileB>(TileA, TileB) {
      const int lane = arch::lane_index(), release_to = consumer.rank_to_release();
      TORCHLASS_NO_UNROLL
      do {
        ring.wait_full(cursor);
        const uint32_t b = arch::shared_address(ring.stage(cursor) + T::LoaderA::kBytes);
        // A second strip is the second of two stacked operands.
        TORCHLASS_UNROLL
        for (int i = 0; i < Map::kStrips; ++i) {
          const int row = warp * Map::kStripRows + i * T::OutputTile::kM;
          T::Mma::template multiply<TileA, TileB>(&d[i * Map::kStripRegisters], ring.stage(cursor),
                                                  row, b, lane, take_turn, pass_turn);
        }
        ring.release(cursor.stage, release_to);
        ring.advance(cursor);
      } while (--steps > 0);
    });
  }
};

}  // namespace torchlass::mainloop
