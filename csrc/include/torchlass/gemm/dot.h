// The float32 kernel for a few rows. It has no use for B twice, so B goes
// straight to registers, with as many loads in flight as possible.
#pragma once

#include "torchlass/epilogue/direct.h"
#include "torchlass/scheduler/dense.h"
#include "torchlass/tile/tile_iterator.h"

namespace torchlass::gemm {

// Config gives Op and Tile, and has no stages. A thread has one column of the tile and one
// place in its depth.
template <class Config>
struct DotGemm {
  using Op = typename Config::Op;
  static constexpr int kTilesB = Op::kAccumulators;
  using Tile = Shape<Config::Tile::kM, Config::Tile::kN / kTilesB, Config::Tile::kK>;
  static constexpr int kThreads = Tile::kN * Tile::kK, kBlocksPerSm = 2;
  static constexpr int kStepsInFlight = 12 / kTilesB;
  static_assert(Config::kSegmentsK == 1 && Tile::kK % kWarpSize == 0 && Op::Reductions::kSize == 0);
  static constexpr Coord kReductionSpan{};

  template <class Traits>
  using Load = tile::TileLoadIterator<Traits, float, tile::Advance::kCol, tile::Space::kGlobal>;
  using LoadA = Load<tile::TileTraits<Tile::kM, Tile::kK, Tile::kK, 1>>;
  using LoadB = Load<tile::TileTraits<Tile::kN, Tile::kK, kThreads, 1>>;
  using Output = epilogue::DirectOutput<Op>;

  using Partials = float[kTilesB][Tile::kM][kThreads];
  static constexpr int kSharedBytes = sizeof(Partials);

  struct Params {
    scheduler::Dense scheduler;
    typename LoadA::Params a;
    Array<typename LoadB::Params, kTilesB> b;
    Output output;

    Params(const Arguments& args, const Schedule& schedule)
        : scheduler(args, schedule, {Tile::kM, Tile::kN}, Tile::kK, false),
          a(args.a.view.as<const float>()),
          output(args.epilogue) {
      for (int i = 0; i < kTilesB; ++i)
        b[i] = typename LoadB::Params(args.operand(true, i).view.template as<const float>());
    }
  };

  static TORCHLASS_DEVICE void run(const Params& params, char* shared) {
    const scheduler::WorkTile work = params.scheduler.work(blockIdx.x, {});
    const int thread = LoadB::Traits::place_of(threadIdx.x, params.b[0].ref.stride);
    const int first_k = work.first_step * Tile::kK;
    LoadA a(params.a, work.batch, {work.origin.row, first_k}, thread % Tile::kK);
    LoadB b(params.b[0], work.batch, {work.origin.col, first_k}, thread);
    LoadB second_b(params.b[kTilesB - 1], work.batch, {work.origin.col, first_k}, thread);
    a.limit_to(work.steps), b.limit_to(work.steps), second_b.limit_to(work.steps);

    float sums[kTilesB][Tile::kM] = {};
    TORCHLASS_NO_UNROLL
    for (int left = work.steps; left > 0; left -= kStepsInFlight) {
      float weights[kStepsInFlight][kTilesB];
      TORCHLASS_UNROLL
      for (int step = 0; step < kStepsInFlight; ++step, ++b, ++second_b) {
        TORCHLASS_UNROLL
        for (int i = 0; i < kTilesB; ++i) weights[step][i] = (i ? second_b : b).load(0)[0];
      }
      TORCHLASS_UNROLL
      for (int row = 0; row < Tile::kM; ++row) {
        if (row > 0 && work.origin.row + row >= params.a.extent.row) break;
        LoadA along = a;
        TORCHLASS_UNROLL
        for (int step = 0; step < kStepsInFlight; ++step, ++along) {
          const float x = along.load(row)[0];
          TORCHLASS_UNROLL
          for (int i = 0; i < kTilesB; ++i) sums[i][row] = fmaf(x, weights[step][i], sums[i][row]);
        }
      }
      TORCHLASS_UNROLL
      for (int step = 0; step < kStepsInFlight; ++step) ++a;
    }

    Partials& partials = *reinterpret_cast<Partials*>(shared);
    TORCHLASS_UNROLL
    for (int i = 0; i < kTilesB * Tile::kM; ++i)
      partials[i / Tile::kM][i % Tile::kM][thread] = sums[i / Tile::kM][i % Tile::kM];
    __syncthreads();
    store_totals(params.output, work, partials);
  }

 private:
  // One warp sums each output.
  static TORCHLASS_DEVICE void store_totals(const Output& output, const scheduler::WorkTile& work,
                                            const Partials& partials) {
    const int lane = threadIdx.x % kWarpSize;
    TORCHLASS_NO_UNROLL
    for (int index = arch::warp_index(); index < Tile::kM * Tile::kN;
         index += kThreads / kWarpSize) {
      const Coord at{index / Tile::kN, index % Tile::kN};
      if (work.origin.row + at.row >= output.extent.row) return;
      typename Op::template Inputs<1> total{};
      TORCHLASS_UNROLL
      for (int i = 0; i < kTilesB; ++i) {
        TORCHLASS_UNROLL
        for (int k = 0; k < Tile::kK; k += kWarpSize)
          total[i][0] += partials[i][at.row][at.col * Tile::kK + k + lane];
        TORCHLASS_UNROLL
        for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
          total[i][0] += __shfl_xor_sync(~0u, total[i][0], distance);
      }
      if (lane == 0) output.run(epilogue::Place<1>{work.output_plane, {work.origin + at}}, total);
    }
  }
};

}  // namespace torchlass::gemm
