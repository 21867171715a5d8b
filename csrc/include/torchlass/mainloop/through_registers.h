#pragma once

#include "torchlass/mainloop/tiling.h"
#include "torchlass/mainloop/unsplit_operands.h"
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
  // Splitting outlasts the other consumer's wgmmas, so the next strip is read and scaled while this
  // one's last wgmmas end. A wider tile has no registers for that, and less need.
  static constexpr bool kReadsAhead =
      std::is_same_v<typename Config::ElementA, float32> && Config::Tile::kN <= 128;

  static TORCHLASS_DEVICE void multiply(typename T::Accumulators& d,
                                        const typename T::Params& params, typename T::Ring ring,
                                        Cursor& cursor, int steps, int warp,
                                        Consumer auto& consumer) {
    using Map = typename T::Mma::Map;
    const auto take_turn = [&] {
      if (kTakesTurns) consumer.step_turn().take();
    };
    const auto pass_turn = [&] {
      if (kTakesTurns) consumer.step_turn().pass();
    };
    consumer.prepare_epilogue();
    d = {};
    T::with_layouts(params, [&]<class TileA, class TileB>(TileA, TileB) {
      const int lane = arch::lane_index(), release_to = consumer.rank_to_release();
      // A second strip is the second of two stacked operands.
      const auto read = [&](Cursor at, int strip) {
        if (strip == 0) ring.wait_full(at);
        const int row = warp * Map::kStripRows + strip * T::OutputTile::kM;
        return T::Mma::template read<TileA>(ring.stage(at), row, lane);
      };
      typename T::Mma::Strip a;
      if (kReadsAhead) a = read(cursor, 0);
      TORCHLASS_NO_UNROLL
      do {
        const uint32_t b = arch::shared_address(ring.stage(cursor) + T::LoaderA::kBytes);
        TORCHLASS_UNROLL
        for (int i = 0; i < Map::kStrips; ++i) {
          if (!kReadsAhead) a = read(cursor, i);
          T::Mma::template multiply<TileB>(&d[i * Map::kStripRegisters], a, b, take_turn, [&] {
            pass_turn();
            if (kReadsAhead && i + 1 < Map::kStrips) {
              a = read(cursor, i + 1);
            } else if (kReadsAhead && steps > 1) {
              Cursor next = cursor;
              ring.advance(next);
              a = read(next, 0);
            }
          });
        }
        ring.release(cursor.stage, release_to);
        ring.advance(cursor);
      } while (--steps > 0);
    });
  }
};

// For float32 at full precision, whose pieces may overflow.
template <class Config>
struct Splitting : ThroughRegisters<Config> {
  using T = FloatTiling<Config>;

  struct Params : T::Params {
    UnsplitOperands<Config::kSegmentsK, Config::kStacked, Config::Tile::kK> unsplit;

    Params() = default;
    Params(const gemm::Arguments& args, const gemm::Schedule& schedule, Coord cluster)
        : T::Params(args, schedule, cluster), unsplit(args) {
      require(bool(args.operand(!Config::kSwap, 0).unsplit), "pieces need their floats too");
    }
  };

  static TORCHLASS_DEVICE void mend(auto& sums, const Params& params, const auto& scheduler,
                                    const auto& target) {
    params.unsplit.template recompute<typename T::OutputMap, Config::kSwap>(
        sums, scheduler, target.batch, target.origin);
  }
};

}  // namespace torchlass::mainloop
