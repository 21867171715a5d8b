#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/epilogue/direct.h"
#include "torchlass/epilogue/staged.h"
#include "torchlass/scheduler/dense.h"

namespace torchlass::gemm {

// How the portable kernels' warps divide a block's one tile, along M, N and K.
template <class Config>
struct WarpGrid {
  using Warps = typename Config::Warps;
  static constexpr int kStages = Config::kStages, kSegmentsK = Config::kSegmentsK;
  static constexpr int kPartitionsK = Warps::kK;
  static constexpr int kWarpsPerPartition = Warps::kM * Warps::kN;
  static constexpr int kThreads = kWarpsPerPartition * kPartitionsK * kWarpSize;

  // A functor with two accumulators has two tiles of B, each half as wide.
  static constexpr int kTilesB = Config::Op::kAccumulators;
  using Tile = Shape<Config::Tile::kM, Config::Tile::kN / kTilesB, Config::Tile::kK>;
  using WarpShape = Shape<Tile::kM / Warps::kM, Tile::kN / Warps::kN, Tile::kK / kPartitionsK>;

  // A stage holds A's tile, and then B's.
  static constexpr int kRowBytes = Tile::kK * sizeof(typename Config::ElementA);
  static_assert(std::is_same_v<typename Config::ElementA, typename Config::ElementB>);
  static constexpr int kStageBytes = (Tile::kM + kTilesB * Tile::kN) * kRowBytes;
  static constexpr int kSharedBytes = kStages * kStageBytes;
  static_assert(kSharedBytes <= 99 * 1024, "consumer cards have 99 KB");
  static TORCHLASS_DEVICE int offset_of_b(int i) { return (Tile::kM + i * Tile::kN) * kRowBytes; }

  struct WarpPlace {
    int index;
    Coord origin;
    int k;
  };

  // A tile that partitions K is too small to gain from staging. A second Op, for float32 outputs,
  // goes direct too.
  template <class Map>
  struct Epilogue {
    static constexpr bool kHasFloatOp = !std::is_void_v<typename Config::FloatOp>;
    template <class Op>
    using Direct =
        epilogue::DirectEpilogueTensorOp<Op, Map, false, kWarpsPerPartition, kPartitionsK>;
    using Staged = epilogue::StagedEpilogue<epilogue::StagedEpilogueTraits<
        typename Config::Op, Map, Config::kSubtileCols, false, false>>;
    using Usual = std::conditional_t<(kPartitionsK > 1), Direct<typename Config::Op>, Staged>;
    using Wide =
        Direct<std::conditional_t<kHasFloatOp, typename Config::FloatOp, typename Config::Op>>;
    static_assert(Wide::kSharedBytes <= kSharedBytes);

    typename Usual::Params usual;
    Array<typename Wide::Params, kHasFloatOp> wide;
    bool is_wide;

    Epilogue(const Arguments& args, const Schedule& schedule)
        : is_wide(kHasFloatOp && args.epilogue.float_output) {
      if (is_wide) {
        wide[0] = typename Wide::Params(args.epilogue);
      } else {
        usual = typename Usual::Params(args.epilogue, schedule.slots,
                                       kSharedBytes / kWarpsPerPartition);
      }
    }

    TORCHLASS_DEVICE void run(auto& d, char* shared, int warp, int batch, Coord origin) const {
      if (kHasFloatOp && is_wide) return Wide(wide[0], shared, warp).run_alone(d, batch, origin);
      Usual(usual, shared, warp).run_alone(d, batch, origin);
    }
  };
  static constexpr Coord kReductionSpan{16, WarpShape::kN};

  // Sees a warp's finished sums, with the Params and their plane and origin, before the epilogue.
  static TORCHLASS_DEVICE void mend(auto&, const auto&...) {}

  // Runs `Gemm`'s main loop on each segment of K, and then its epilogue, which reuses the ring.
  template <class Gemm>
  static TORCHLASS_DEVICE void run_tile(const typename Gemm::Params& params, char* ring) {
    const scheduler::WorkTile work = params.scheduler.work(blockIdx.x, {});
    const int index = arch::warp_index();
    const WarpPlace warp{
        index,
        {index % Warps::kM * WarpShape::kM, index / Warps::kM % Warps::kN * WarpShape::kN},
        kPartitionsK > 1 ? index / kWarpsPerPartition * WarpShape::kK : 0};
    typename Gemm::Accumulators d{};
    TORCHLASS_UNROLL
    for (int segment = 0; segment < kSegmentsK; ++segment) {
      scheduler::WorkTile part = work;
      if constexpr (kSegmentsK > 1) {
        const int begin = larger(work.first_step, params.segments.begin(segment));
        const int end = smaller(work.first_step + work.steps, params.segments.end(segment));
        part.first_step = begin - params.segments.begin(segment),
        part.steps = larger(end - begin, 0);
      }
      Gemm::main_loop(d, params, segment, part, ring, warp);
      __syncthreads();
    }
    Gemm::mend(d, params, work.output_plane, work.origin + warp.origin);
    params.epilogue.run(d, ring, index, work.output_plane, work.origin + warp.origin);
  }
};

}  // namespace torchlass::gemm
