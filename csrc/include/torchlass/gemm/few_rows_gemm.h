// The Finish of a plain GEMM of a few rows: the scheduler places a tile, and an Op writes it.
#pragma once

#include "torchlass/epilogue/direct.h"
#include "torchlass/scheduler/dense.h"

namespace torchlass::gemm {

// Config gives Op, FloatOp and Tile.
template <class Config>
struct GemmFinish {
  using Op = typename Config::Op;
  // An Op with two accumulators has two tiles of B, each half as wide.
  using Tile = Shape<Config::Tile::kM, Config::Tile::kN / Op::kAccumulators, Config::Tile::kK>;
  static constexpr bool kHasFloatOp = !std::is_void_v<typename Config::FloatOp>;
  using FloatOp = std::conditional_t<kHasFloatOp, typename Config::FloatOp, Op>;
  static_assert(Config::kSegmentsK == 1 && Op::Reductions::kSize == 0);

  scheduler::Dense scheduler;
  int units = scheduler.units;
  epilogue::DirectOutput<Op> output;
  epilogue::DirectOutput<FloatOp> float_output;
  bool is_float;

  GemmFinish(const Arguments& args, const Schedule& schedule)
      : scheduler(args, schedule, {Tile::kM, Tile::kN}, Tile::kK, false),
        output(args.epilogue),
        float_output(args.epilogue),
        is_float(args.epilogue.float_output) {}

  struct Target {
    epilogue::Place<1> place;
    bool is_inside;
  };

  TORCHLASS_DEVICE Target target(int unit, Coord at) const {
    const scheduler::WorkTile work = scheduler.work(unit, {});
    return {{work.output_plane, {work.origin + at}}, output.contains(work.origin + at)};
  }

  TORCHLASS_DEVICE void write(const Target& target, Array<float, Op::kAccumulators> totals) const {
    typename Op::template Inputs<1> in{};
    TORCHLASS_UNROLL
    for (int i = 0; i < totals.kSize; ++i) in[i][0] = totals[i];
    if (kHasFloatOp && is_float) {
      float_output.run(target.place, in);
    } else {
      output.run(target.place, in);
    }
  }
};

}  // namespace torchlass::gemm
