#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/core/array.h"

namespace torchlass::warp {

// Names the hardware instruction, one warp's share of it, and the distance between that warp's
// neighbouring instructions, counted in instructions.
template <class Operator_, class OpDelta_ = Shape<1, 1>>
struct MmaTensorOpPolicy {
  using Operator = Operator_;
  using MmaShape = typename Operator::WarpShape;
  using OpDelta = OpDelta_;
  static_assert(MmaShape::kM == 16 && OpDelta::kN == 1,
                "epilogues need unbroken strips of 16 rows");
};

// Where a warp's accumulators lie in its tile. The tile is a stack of 16-row strips, and each run
// of four registers is one 16x8 fragment, under mma.sync and wgmma alike.
template <class WarpShape, class Policy>
struct FragmentMap {
  static constexpr int kStripRows = Policy::MmaShape::kM;
  static constexpr int kStrips = WarpShape::kM / kStripRows;
  static constexpr int kStripDelta = kStripRows * Policy::OpDelta::kM;
  static constexpr int kCols = WarpShape::kN;
  static constexpr int kStripRegisters = kStripRows * kCols / kWarpSize;
  using Accumulators = Array<float, kStrips * kStripRegisters>;

  // The tensor-core lane whose accumulators this one holds, and the other way round.
  static TORCHLASS_HOST_DEVICE constexpr unsigned place_of(unsigned lane) {
    if constexpr (requires { Policy::Operator::place_of; }) lane = Policy::Operator::place_of(lane);
    return lane;
  }

  static TORCHLASS_HOST_DEVICE constexpr Coord coord(unsigned lane, unsigned reg) {
    lane = place_of(lane);
    const unsigned strip = reg / kStripRegisters, i = reg % kStripRegisters;
    return {static_cast<int>(strip * kStripDelta + lane / 4 + i / 2 % 2 * 8),
            static_cast<int>(i / 4 * 8 + lane % 4 * 2 + i % 2)};
  }
};

// Copies run number `index` from each of the equal parts of `registers`; `Runs` is an array of one
// run per part. Registers have no run-time index, so this is a tree of branches. It lets an
// epilogue be a short loop: small code, and one copy of the functor.
template <class Runs, int kFirst = 0, int kEnd = -1, int kCount>
TORCHLASS_HOST_DEVICE Runs select_runs(const Array<float, kCount>& registers, int index) {
  constexpr int kPart = kCount / Runs::kSize, kRun = sizeof(Runs) / sizeof(float) / Runs::kSize;
  constexpr int kLimit = kEnd < 0 ? kPart / kRun : kEnd, kMiddle = (kFirst + kLimit) / 2;
  if constexpr (kLimit - kFirst > 1) {
    return index < kMiddle ? select_runs<Runs, kFirst, kMiddle>(registers, index)
                           : select_runs<Runs, kMiddle, kLimit>(registers, index);
  } else {
    Runs runs;
    TORCHLASS_UNROLL
    for (int i = 0; i < Runs::kSize * kRun; ++i) {
      runs[i / kRun][i % kRun] =
          arch::opaque_copy(registers[i / kRun * kPart + kFirst * kRun + i % kRun]);
    }
    return runs;
  }
}

// The same for an index that is a constant once its loop is unrolled.
template <class Runs, int kCount>
TORCHLASS_HOST_DEVICE Runs fixed_runs(const Array<float, kCount>& registers, int index) {
  constexpr int kPart = kCount / Runs::kSize, kRun = sizeof(Runs) / sizeof(float) / Runs::kSize;
  Runs runs;
  TORCHLASS_UNROLL
  for (int i = 0; i < Runs::kSize * kRun; ++i)
    runs[i / kRun][i % kRun] = registers[i / kRun * kPart + index * kRun + i % kRun];
  return runs;
}

// Reorders a tile whose columns are `kParts` products side by side into one product after another.
// The indices are constants, so no instruction results.
template <class Map, int kParts>
TORCHLASS_HOST_DEVICE auto unstack_columns(const typename Map::Accumulators& d) {
  constexpr int kRun = Map::kStripRegisters / kParts;
  typename Map::Accumulators parts;
  TORCHLASS_UNROLL
  for (int i = 0; i < d.kSize; ++i) {
    const int strip = i / Map::kStripRegisters, part = i % Map::kStripRegisters / kRun;
    parts[(part * Map::kStrips + strip) * kRun + i % kRun] = d[i];
  }
  return parts;
}

}  // namespace torchlass::warp
