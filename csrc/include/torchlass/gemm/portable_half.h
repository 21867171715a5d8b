// The portable 16-bit kernel: a ring of stages, ldmatrix and mma.sync.
#pragma once

#include "torchlass/gemm/warp_grid.h"
#include "torchlass/mainloop/operand_sums.h"
#include "torchlass/tile/operand_stream.h"
#include "torchlass/warp/mma_tensor_op.h"

namespace torchlass::gemm {

// Config gives ElementA, ElementB, Op, FloatOp, kSubtileCols, Tile, Warps (along M, N and K),
// kSegmentsK, kStages, kMajorA, kMajorB and kAligned.
template <class Config>
struct PortableHalfGemm : WarpGrid<Config> {
  using Element = typename Config::ElementA;
  using Grid = WarpGrid<Config>;
  using Grid::kPartitionsK, Grid::kSegmentsK, Grid::kStages, Grid::kThreads, Grid::kTilesB;
  using Grid::kSharedBytes, Grid::kStageBytes, Grid::kWarpsPerPartition, Grid::offset_of_b;
  using typename Grid::Tile, typename Grid::WarpPlace, typename Grid::WarpShape;
  // Loads that pass through registers have only other warps to hide behind.
  static constexpr int kBlocksPerSm = Config::kAligned ? 2 : larger(384 / kThreads, 2);

  using TileA = tile::OperandTile<Element, Tile::kM, Tile::kK, Config::kMajorA>;
  using TileB = tile::OperandTile<Element, Tile::kN, Tile::kK, Config::kMajorB>;
  template <class Layout>
  using Stream =
      std::conditional_t<Config::kAligned, tile::AlignedStream<Element, Layout, kThreads>,
                         tile::UnalignedStream<Element, Layout, kThreads>>;
  using StreamA = Stream<TileA>;
  using StreamB = Stream<TileB>;
  // With equal tiles, one summer serves either operand.
  static constexpr bool kSumsOperand = TileA::kTransposed && std::is_same_v<TileA, TileB>;

  using Mma = warp::MmaTensorOp<WarpShape, warp::MmaTensorOpPolicy<arch::MmaSync<Element>>>;
  using Map = typename Mma::Map;
  using Accumulators = Array<float, kTilesB * Map::Accumulators::kSize>;
  static constexpr int kSubsteps = WarpShape::kK / Mma::kDepth;
  static_assert(kSubsteps % 2 == 0, "two sets of fragments take turns");

  struct Params {
    scheduler::Dense scheduler;
    mainloop::SumParams sums;
    Array<typename StreamA::Params, kSegmentsK> a;
    Array<typename StreamB::Params, kSegmentsK * kTilesB> b;
    SegmentSteps<kSegmentsK> segments;
    typename Grid::template Epilogue<Map> epilogue;

    Params(const Arguments& args, const Schedule& schedule)
        : scheduler(args, schedule, {Tile::kM, Tile::kN}, Tile::kK, false),
          sums(args, {Tile::kM, Tile::kN}, false),
          segments(args, Tile::kK),
          epilogue(args, schedule) {
      require(!sums.destination || kSumsOperand, "this kernel cannot sum an operand");
      const auto view = [&](bool is_b, int i) {
        return args.operand(is_b, i).view.template as<const Element>();
      };
      for (int i = 0; i < a.kSize; ++i) a[i] = StreamA::lower(view(false, i));
      for (int i = 0; i < b.kSize; ++i) b[i] = StreamB::lower(view(true, i));
    }
  };

  static TORCHLASS_DEVICE void run(const Params& params, char* ring) {
    Grid::template run_tile<PortableHalfGemm>(params, ring);
  }

  static TORCHLASS_DEVICE void main_loop(Accumulators& d, const Params& params, int segment,
                                         const scheduler::WorkTile& work, char* ring,
                                         WarpPlace warp) {
    const int lane = threadIdx.x % kWarpSize, first_k = work.first_step * Tile::kK;
    const auto stream_b = [&](int i) {
      return StreamB(params.b[segment + i], {ring + offset_of_b(i), kStageBytes, kStages},
                     work.batch, work.origin.col, first_k);
    };
    StreamA a(params.a[segment], {ring, kStageBytes, kStages}, work.batch, work.origin.row,
              first_k);
    StreamB b = stream_b(0), second_b = stream_b(kTilesB - 1);
    // Commits even when nothing is left, so that the count of pending groups stays the same.
    const auto load_stage = [&](int step) {
      if (step < work.steps) {
        a.request(), b.request();
        if constexpr (kTilesB > 1) second_b.request(), second_b.hand_over();
        a.hand_over(), b.hand_over();
      }
      arch::cp_async_commit();
    };
    const auto wait_for_stage = [] {
      arch::cp_async_wait<kStages - 2>();
      __syncthreads();
    };

    typename Mma::FragmentA fragments_a[2];
    typename Mma::FragmentB fragments_b[2][kTilesB];
    const char* stage = ring;
    const auto load_fragments = [&](int substep) {
      const int k = warp.k + substep * Mma::kDepth;
      Mma::template load_a<TileA>(fragments_a[substep % 2], stage, warp.origin.row, k, lane);
      TORCHLASS_UNROLL
      for (int i = 0; i < kTilesB; ++i) {
        Mma::template load_b<TileB>(fragments_b[substep % 2][i], stage + offset_of_b(i),
                                    warp.origin.col, k, lane);
      }
    };
    mainloop::OperandSummer<Element, TileA, kThreads / kWarpSize> summer(params.sums, work.origin,
                                                                         warp.index);
    const bool summing = kSumsOperand && params.sums.destination;

    TORCHLASS_NO_UNROLL
    for (int step = 0; step < kStages - 1; ++step) load_stage(step);
    wait_for_stage();
    load_fragments(0);

    // Fragments are read one substep ahead of their use, across the stage boundary too.
    TORCHLASS_NO_UNROLL
    for (int step = 0; step < work.steps; ++step) {
      if (summing) summer.add(stage + params.sums.of_b * offset_of_b(0), arch::lane_index());
      TORCHLASS_UNROLL
      for (int substep = 0; substep < kSubsteps; ++substep) {
        if (substep == kSubsteps - 1) {
          wait_for_stage();
          stage = stage == ring + (kStages - 1) * kStageBytes ? ring : stage + kStageBytes;
        }
        load_fragments((substep + 1) % kSubsteps);
        TORCHLASS_UNROLL
        for (int i = 0; i < kTilesB; ++i) {
          Mma::multiply(&d[i * Map::Accumulators::kSize], fragments_a[substep % 2],
                        fragments_b[substep % 2][i]);
        }
        if (substep == 0) load_stage(step + kStages - 1);
      }
    }
    if (summing) summer.store({work.output_plane}, lane);
  }
};

}  // namespace torchlass::gemm
