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

  static TORCHLASS_HOST_DEVICE constexpr Coord coord(unsigned lane, unsigned reg) {
    const unsigned strip = reg / kStripRegisters, i = reg % kStripRegisters;
    return {static_cast<int>(strip * kStripDelta + lane / 4 + i / 2 % 2 * 8),
            static_cast<int>(i / 4 * 8 + lane % 4 * 2 + i % 2)};
  }
};

// Copies run number `index` of `kRun` registers. Registers have no run-time index, so this is a
// tree of branches. It lets an epilogue be a short loop: small code, and one copy of the functor.
template <int kRun, int kFirst = 0, int kEnd = -1, int kCount>
TORCHLASS_HOST_DEVICE void select_run(const Array<float, kCount>& registers, int index,
                                      Array<float, kRun>& run) {
  constexpr int kLimit = kEnd < 0 ? kCount / kRun : kEnd;
  constexpr int kMiddle = (kFirst + kLimit) / 2;
  if constexpr (kLimit - kFirst == 1) {
    TORCHLASS_UNROLL
    for (int i = 0; i < kRun; ++i) {
#ifdef __CUDA_ARCH__
      run[i] = arch::opaque_copy(registers[kFirst * kRun + i]);
#else
      run[i] = registers[kFirst * kRun + i];
#endif
    }
  } else if (index < kMiddle) {
    select_run<kRun, kFirst, kMiddle>(registers, index, run);
  } else {
    select_run<kRun, kMiddle, kLimit>(registers, index, run);
  }
}

}  // namespace torchlass::warp
