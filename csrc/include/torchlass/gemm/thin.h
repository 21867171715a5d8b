// The Weights of a 16-bit GEMM of a few rows whose operands are not aligned. Each lane reads what
// it gives to mma.sync from wherever it lies. The warps take K in turn.
#pragma once

#include "torchlass/gemm/few_rows.h"
#include "torchlass/gemm/few_rows_gemm.h"
#include "torchlass/tile/unaligned_chunk.h"

namespace torchlass::gemm {

template <class Config>
struct ThinWeights : PlainWeights {
  using PlainWeights::PlainWeights;
  using Tile = typename Config::Tile;
  using Loaded = tile::UnalignedChunk;
  // Four lanes share a row, and each has a chunk of it.
  static constexpr int kWarpDepth = 4 * Chunk::kElements, kWarps = Tile::kK / kWarpDepth;
  static constexpr int kThreads = kWarps * kWarpSize, kBlocksPerSm = 2, kStepsInFlight = 3;
  static_assert(Tile::kM == 8 && Tile::kN == 16);
  using Sums = PartSums<Tile::kM, Tile::kN, 1, kWarps>;

  struct Operand {
    TensorView<const uint16_t> view;
    Loaded::Source source;

    explicit Operand(const gemm::Operand& given)
        : view(given.view.as<const uint16_t>()), source(view) {}
  };

  struct Params : GemmFinish<Config> {
    Operand a, b;

    Params(const Arguments& args, const Schedule& schedule)
        : GemmFinish<Config>(args, schedule), a(args.a), b(args.b) {
      require(!args.sums.destination, "this kernel cannot sum an operand");
    }
  };

  static TORCHLASS_DEVICE void multiply(const Params& params, int unit, Sums& parts) {
    const scheduler::WorkTile work = params.scheduler.work(unit, {});
    const int warp = threadIdx.x / kWarpSize, row = threadIdx.x % kWarpSize / 4;
    const int end = smaller<int64_t>(int64_t{work.first_step + work.steps} * Tile::kK,
                                     params.a.view.extent.col);
    // A row past the edge repeats the last one, into sums that are never stored.
    const auto row_of = [&](const Operand& operand, int index) {
      return operand.view.ref.pointer(work.batch, {smaller(index, operand.view.extent.row - 1), 0});
    };
    const uint16_t* const rows[] = {row_of(params.a, work.origin.row + row),
                                    row_of(params.b, work.origin.col + row),
                                    row_of(params.b, work.origin.col + row + 8)};
    const int own = threadIdx.x % 4 * Chunk::kElements;
    int first = work.first_step * Tile::kK + warp * kWarpDepth;
    WarpSums<typename Config::ElementA> sums;
    const auto add = [&](const Loaded(&step)[3]) {
      sums.multiply(step[0].shifted(params.a.source.stride),
                    step[1].shifted(params.b.source.stride),
                    step[2].shifted(params.b.source.stride));
    };

    // Away from the rows' ends, nothing needs a check.
    constexpr int kReach = (kStepsInFlight - 1) * Tile::kK + kWarpDepth + Chunk::kElements;
    const bool is_contiguous = params.a.source.stride == 1 && params.b.source.stride == 1;
    TORCHLASS_NO_UNROLL
    for (; is_contiguous && first <= end - kReach; first += kStepsInFlight * Tile::kK) {
      Loaded loaded[kStepsInFlight][3];
      TORCHLASS_UNROLL
      for (int i = 0; i < 3 * kStepsInFlight; ++i)
        loaded[i / 3][i % 3] = Loaded(rows[i % 3] + first + own + i / 3 * Tile::kK);
      TORCHLASS_UNROLL
      for (const auto& step : loaded) add(step);
    }
    TORCHLASS_NO_UNROLL
    for (; first < end; first += Tile::kK) {
      const int k = first + own, count = smaller(end - k, int{Chunk::kElements});
      const auto load = [&](const Loaded::Source& source, int i) {
        return Loaded(source, rows[i] + k * source.stride, count);
      };
      add({load(params.a.source, 0), load(params.b.source, 1), load(params.b.source, 2)});
    }
    sums.put(parts, threadIdx.x);
  }
};

}  // namespace torchlass::gemm
