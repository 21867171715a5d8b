#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/gemm/scheduler.h"

namespace torchlass::gemm {

// How the portable kernels' warps divide a block's one tile, along M, N and K.
template <class Config>
struct WarpGrid {
  using Warps = typename Config::Warps;
  static constexpr int kStages = Config::kStages, kProducts = Config::kProducts;
  static constexpr int kPartitionsK = Warps::kK;
  static constexpr int kWarpsPerPartition = Warps::kM * Warps::kN;
  static constexpr int kThreads = kWarpsPerPartition * kPartitionsK * kWarpSize;

  // A functor with two accumulators has two tiles of B, each half as wide.
  static constexpr int kTilesB = Config::OutputOp::kAccumulators;
  using Tile = Shape<Config::Tile::kM, Config::Tile::kN / kTilesB, Config::Tile::kK>;
  using WarpShape = Shape<Tile::kM / Warps::kM, Tile::kN / Warps::kN, Tile::kK / kPartitionsK>;

  // A stage holds A's tile, and then B's.
  static constexpr int kRowBytes = Tile::kK * sizeof(typename Config::Element);
  static constexpr int kStageBytes = (Tile::kM + kTilesB * Tile::kN) * kRowBytes;
  static constexpr int kSharedBytes = kStages * kStageBytes;
  static_assert(kSharedBytes <= 99 * 1024, "consumer cards have 99 KB");
  static TORCHLASS_DEVICE int offset_of_b(int i) { return (Tile::kM + i * Tile::kN) * kRowBytes; }

  struct WarpPlace {
    int index;
    Coord origin;
    int k;
  };

  // Runs `Gemm`'s main loop once for each product, and then its epilogue, which reuses the ring.
  template <class Gemm>
  static TORCHLASS_DEVICE void run_tile(const typename Gemm::Params& params, char* ring) {
    const WorkTile work = params.scheduler.work(blockIdx.x, {});
    const int index = arch::warp_index();
    const WarpPlace warp{
        index,
        {index % Warps::kM * WarpShape::kM, index / Warps::kM % Warps::kN * WarpShape::kN},
        kPartitionsK > 1 ? index / kWarpsPerPartition * WarpShape::kK : 0};
    typename Gemm::Accumulators d{};
    TORCHLASS_UNROLL
    for (int product = 0; product < kProducts; ++product) {
      Gemm::main_loop(d, params, product, work, ring, warp);
      __syncthreads();
    }
    typename Gemm::Epilogue(params.epilogue, ring, index)(d, work.output_plane,
                                                          work.origin + warp.origin);
  }
};

}  // namespace torchlass::gemm
