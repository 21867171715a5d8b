// The 16-bit kernel for a few rows whose operands are not aligned. Each lane reads what it gives to
// mma.sync from wherever it lies, so the weight is read once and nothing passes through shared
// memory. The warps take K in turn.
#pragma once

#include "torchlass/arch/mma.h"
#include "torchlass/epilogue/direct.h"
#include "torchlass/scheduler/dense.h"
#include "torchlass/tile/unaligned_chunk.h"

namespace torchlass::gemm {

// Config gives ElementA, Op, FloatOp and Tile, and has no stages.
template <class Config>
struct ThinGemm {
  using Tile = typename Config::Tile;
  using Loaded = tile::UnalignedChunk;
  // Four lanes share a row, and each has a chunk of it.
  static constexpr int kWarpDepth = 4 * Chunk::kElements, kWarps = Tile::kK / kWarpDepth;
  static constexpr int kThreads = kWarps * kWarpSize, kBlocksPerSm = 2, kStepsInFlight = 3;
  static constexpr Coord kReductionSpan{};
  // B is on mma.sync's side of 16.
  static_assert(Tile::kM == 8 && Tile::kN == 16 && Config::kSegmentsK == 1);

  using Partials = float[kWarps][Tile::kM][Tile::kN];
  static constexpr int kSharedBytes = sizeof(Partials);

  struct Operand {
    TensorView<const uint16_t> view;
    Loaded::Source source;

    explicit Operand(const gemm::Operand& given)
        : view(given.view.as<const uint16_t>()), source(view) {}
  };

  struct Params {
    scheduler::Dense scheduler;
    Operand a, b;
    epilogue::DirectOutput<typename Config::Op> output;
    epilogue::DirectOutput<typename Config::FloatOp> float_output;
    bool is_float;

    Params(const Arguments& args, const Schedule& schedule)
        : scheduler(args, schedule, {Tile::kM, Tile::kN}, Tile::kK, false),
          a(args.a),
          b(args.b),
          output(args.epilogue),
          float_output(args.epilogue),
          is_float(args.epilogue.float_output) {
      require(!args.sums.destination, "this kernel cannot sum an operand");
    }
  };

  static TORCHLASS_DEVICE void run(const Params& params, char* shared) {
    const scheduler::WorkTile work = params.scheduler.work(blockIdx.x, {});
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
    float sums[4]{};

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
      for (const auto& step : loaded) multiply(sums, params, step);
    }
    TORCHLASS_NO_UNROLL
    for (; first < end; first += Tile::kK) {
      const int k = first + own, count = smaller(end - k, int{Chunk::kElements});
      const auto load = [&](const Loaded::Source& source, int i) {
        return Loaded(source, rows[i] + k * source.stride, count);
      };
      multiply(sums, params,
               {load(params.a.source, 0), load(params.b.source, 1), load(params.b.source, 2)});
    }

    Partials& partials = *reinterpret_cast<Partials*>(shared);
    TORCHLASS_UNROLL
    for (int i = 0; i < 4; ++i)
      partials[warp][threadIdx.x % 4 * 2 + i % 2][row + i / 2 * 8] = sums[i];
    __syncthreads();
    if (threadIdx.x >= Tile::kM * Tile::kN) return;
    const Coord at{int(threadIdx.x / Tile::kN), int(threadIdx.x % Tile::kN)};
    float total = 0;
    TORCHLASS_UNROLL
    for (int i = 0; i < kWarps; ++i) total += partials[i][at.row][at.col];
    const epilogue::Place<1> place{work.output_plane, {work.origin + at}};
    if (params.is_float) {
      params.float_output.run(place, {{{total}}});
    } else {
      params.output.run(place, {{{total}}});
    }
  }

 private:
  // The order of K within a step does not matter, as long as both operands have it.
  static TORCHLASS_DEVICE void multiply(float* sums, const Params& params,
                                        const Loaded (&step)[3]) {
    const Chunk b = step[0].shifted(params.a.source.stride);
    const Chunk top = step[1].shifted(params.b.source.stride);
    const Chunk bottom = step[2].shifted(params.b.source.stride);
    TORCHLASS_UNROLL
    for (int j = 0; j < 4; j += 2) {
      const uint32_t a[] = {top.words[j], bottom.words[j], top.words[j + 1], bottom.words[j + 1]};
      arch::MmaSync<typename Config::ElementA>::mma(sums, a, b.words + j);
    }
  }
};

}  // namespace torchlass::gemm
