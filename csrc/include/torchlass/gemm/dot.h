// The Weights of a float32 GEMM of a few rows. They have any strides, and come one float at a time.
#pragma once

#include "torchlass/gemm/few_rows.h"
#include "torchlass/gemm/few_rows_gemm.h"
#include "torchlass/tile/tile_iterator.h"

namespace torchlass::gemm {

// A thread has one column of the tile and one place in its depth.
template <class Config>
struct DotWeights : PlainWeights {
  using PlainWeights::PlainWeights;
  using Tile = typename GemmFinish<Config>::Tile;
  static constexpr int kTilesB = Config::Op::kAccumulators, kStepsInFlight = 12 / kTilesB;
  static constexpr int kThreads = Tile::kN * Tile::kK, kBlocksPerSm = 2;
  using Sums = PartSums<Tile::kM, Tile::kN, kTilesB, Tile::kK>;

  template <class Traits>
  using Load = tile::TileLoadIterator<Traits, float, tile::Advance::kCol, tile::Space::kGlobal>;
  using LoadA = Load<tile::TileTraits<Tile::kM, Tile::kK, Tile::kK, 1>>;
  using LoadB = Load<tile::TileTraits<Tile::kN, Tile::kK, kThreads, 1>>;

  struct Params : GemmFinish<Config> {
    typename LoadA::Params a;
    Array<typename LoadB::Params, kTilesB> b;

    Params(const Arguments& args, const Schedule& schedule)
        : GemmFinish<Config>(args, schedule), a(args.a.view.as<const float>()) {
      for (int i = 0; i < kTilesB; ++i)
        b[i] = typename LoadB::Params(args.operand(true, i).view.template as<const float>());
    }
  };

  static TORCHLASS_DEVICE void multiply(const Params& params, int unit, Sums& parts) {
    const scheduler::WorkTile work = params.scheduler.work(unit, {});
    const unsigned thread = LoadB::Traits::place_of(threadIdx.x, params.b[0].ref.stride);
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

    TORCHLASS_UNROLL
    for (int i = 0; i < kTilesB; ++i) {
      TORCHLASS_UNROLL
      for (int row = 0; row < Tile::kM; ++row)
        parts.at(thread % Tile::kK, row, i * Tile::kN + thread / Tile::kK) = sums[i][row];
    }
  }
};

}  // namespace torchlass::gemm
