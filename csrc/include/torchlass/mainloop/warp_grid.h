#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/scheduler/dense.h"

namespace torchlass::mainloop {

// A warp's share of its block's tile.
struct WarpPlace {
  int index;
  Coord origin;
  int k;
};

// What the portable kernel's mainloops share: how warps divide a tile, and what a stage holds.
// Config gives ElementA, ElementB, Op, Tile, Warps (along M, N and K), kSegmentsK and kStages.
template <class Config>
struct WarpGrid {
  using Warps = typename Config::Warps;
  static constexpr int kSegmentsK = Config::kSegmentsK;
  static constexpr int kMinStages = Config::kStages, kMaxStages = Config::kStages;
  // Whether the stream's next kernel may start only after the main loop.
  static constexpr bool kAdmitsLate = false;
  static constexpr int kThreads = Warps::kM * Warps::kN * Warps::kK * kWarpSize;

  // A functor with two accumulators has two tiles of B, each half as wide.
  static constexpr int kTilesB = Config::Op::kAccumulators;
  using Tile = Shape<Config::Tile::kM, Config::Tile::kN / kTilesB, Config::Tile::kK>;
  using WarpShape = Shape<Tile::kM / Warps::kM, Tile::kN / Warps::kN, Tile::kK / Warps::kK>;

  // A stage holds A's tile, and then B's.
  static constexpr int kBytesA = Tile::kM * Tile::kK * sizeof(typename Config::ElementA);
  static constexpr int kBytesB = Tile::kN * Tile::kK * sizeof(typename Config::ElementB);
  static constexpr int kStageBytes = kBytesA + kTilesB * kBytesB;
  static_assert(kMinStages * kStageBytes <= 99 * 1024, "consumer cards have 99 KB");
  static TORCHLASS_DEVICE int offset_of_b(int i) { return kBytesA + i * kBytesB; }

  static TORCHLASS_DEVICE WarpPlace own_place() {
    const int index = arch::warp_index();
    return {index,
            {index % Warps::kM * WarpShape::kM, index / Warps::kM % Warps::kN * WarpShape::kN},
            Warps::kK > 1 ? index / (Warps::kM * Warps::kN) * WarpShape::kK : 0};
  }

  // A mainloop whose sums can overflow may replace this, to compute those again before the
  // epilogue. It gets a warp's sums, the Params, the scheduler, and the sums' plane and origin.
  static TORCHLASS_DEVICE void mend(auto&, const auto&...) {}
};

}  // namespace torchlass::mainloop
