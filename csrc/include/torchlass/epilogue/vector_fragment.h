#pragma once

#include "torchlass/arch/memory.h"
#include "torchlass/core/numeric.h"
#include "torchlass/core/shape.h"

namespace torchlass::epilogue {

template <class Element>
struct VectorView {
  const Element* data = nullptr;
  int64_t stride = 0;
  int size = 0;

  TORCHLASS_DEVICE uint32_t bits(int i) const {
    return data && i < size ? bit_cast<uint16_t>(data[i * stride]) : 0;
  }

  // Warms L1 with `count` elements, so that the epilogue does not wait for them.
  TORCHLASS_DEVICE void prefetch(int first, int count, int lane) const {
    const int offset = lane * 16;
    if (data && offset < count && first + offset < size) {
      arch::prefetch_l1(data + (first + offset) * stride);
    }
  }
};

// The values of a vector that the first `kRegisters` accumulators of `Map` need. Along their
// columns a lane needs 16 of every 64, so the warp pools them, one pair per lane, and shuffles.
template <class Element, class Map, int kRegisters, bool kAlongColumns>
class VectorFragment {
 public:
  TORCHLASS_DEVICE void load(const VectorView<Element>& vector, int first, int lane) {
    TORCHLASS_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const int low = first + (kAlongColumns ? 64 * i + 2 * lane : Map::kStripDelta * i + lane / 4);
      pairs_[i] = vector.bits(low) | vector.bits(low + (kAlongColumns ? 1 : 8)) << 16;
    }
  }

  // The values for the 16x8 fragment whose four registers begin at `reg`.
  TORCHLASS_DEVICE Array<float, 4> values(int reg, int lane) const {
    const int col = Map::coord(0, reg).col;
    const uint32_t pair = kAlongColumns
                              ? __shfl_sync(~0u, pairs_[col / 64], col % 64 / 2 + lane % 4)
                              : pairs_[reg / Map::kStripRegisters];
    const float low = Numeric<Element>::unpack(pair, 0), high = Numeric<Element>::unpack(pair, 1);
    return kAlongColumns ? Array<float, 4>{low, high, low, high}
                         : Array<float, 4>{low, low, high, high};
  }

 private:
  static constexpr int kPairs = kAlongColumns
                                    ? ceil_div(smaller(kRegisters, Map::kStripRegisters), 32)
                                    : ceil_div(kRegisters, Map::kStripRegisters);
  Array<uint32_t, kPairs> pairs_;
};

}  // namespace torchlass::epilogue
