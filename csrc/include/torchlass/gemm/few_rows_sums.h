// The sums of the kernel for a few rows: in a warp's registers, and then in shared memory.
#pragma once

#include "torchlass/arch/mma.h"
#include "torchlass/core/array.h"
#include "torchlass/core/chunk.h"

namespace torchlass::gemm {

// A tile's sums over each of `kParts` parts of K, which are added in a fixed order. With two
// accumulators an element has two of the weight's rows, which are numbered `kCols` apart.
template <int kRows, int kCols_, int kAccumulators, int kParts_>
class PartSums {
  static constexpr int kPartsPerLane = 8;

 public:
  static constexpr int kCols = kCols_, kParts = kParts_, kWeightRows = kAccumulators * kCols;
  // A block's first `kAdders` threads add, and `kLanes` neighbours share an element.
  static constexpr int kLanes = kParts / kPartsPerLane, kAdders = kRows * kCols * kLanes;
  static_assert(kParts % kPartsPerLane == 0 && kWarpSize % kLanes == 0 && kAdders % kWarpSize == 0);
  using Totals = Array<float, kAccumulators>;

  static TORCHLASS_HOST_DEVICE Coord element_of(unsigned adder) {
    return {int(adder / kLanes / kCols), int(adder / kLanes % kCols)};
  }

  TORCHLASS_HOST_DEVICE float& at(unsigned part, unsigned row, unsigned weight_row) {
    const unsigned element = row * kCols + weight_row % kCols;
    return sums_[weight_row / kCols][part / kLanes][element * kLanes + part % kLanes];
  }

  TORCHLASS_HOST_DEVICE Totals share_of(unsigned adder) const {
    Totals share{};
    TORCHLASS_UNROLL
    for (int i = 0; i < kAccumulators * kPartsPerLane; ++i)
      share[i % kAccumulators] += sums_[i % kAccumulators][i / kAccumulators][adder];
    return share;
  }

  TORCHLASS_DEVICE Totals totals(unsigned adder) const {
    Totals found = share_of(adder);
    TORCHLASS_UNROLL
    for (int bit = 1; bit < kLanes; bit *= 2) {
      TORCHLASS_UNROLL
      for (float& total : found.items) total += __shfl_xor_sync(~0u, total, bit);
    }
    return found;
  }

 private:
  // Where a warp's lanes have different parts, the padding keeps them on different banks.
  float sums_[kAccumulators][kPartsPerLane][kAdders + (kLanes > 1 ? kLanes : 0)];
};

// A warp's sums for eight rows of the input and 16 of the weight, which is mma.sync's A. Lane `l`
// brings chunks of the input's row `l / 4`, and of the weight's rows `l / 4` and `l / 4 + 8`.
template <class Element>
struct WarpSums {
  float sums[4]{};

  // The order of K does not matter, as long as both operands have it.
  TORCHLASS_DEVICE void multiply(Chunk input, Chunk top, Chunk bottom) {
    TORCHLASS_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const uint32_t a[] = {top.words[i], bottom.words[i], top.words[i + 1], bottom.words[i + 1]};
      arch::MmaSync<Element>::mma(sums, a, input.words + i);
    }
  }

  // Writes the sums to a PartSums, in which each warp has one part of K.
  TORCHLASS_HOST_DEVICE void put(auto& parts, unsigned thread) const {
    TORCHLASS_UNROLL
    for (int i = 0; i < 4; ++i)
      parts.at(thread / kWarpSize, thread % 4 * 2 + i % 2, thread / 4 % 8 + i / 2 * 8) = sums[i];
  }
};

}  // namespace torchlass::gemm
