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
    if (data && offset < count && first + offset < size)
      arch::prefetch_l1(data + (first + offset) * stride);
  }
};

// The values of a vector that one subtile of up to 64 columns needs, in one register per lane.
// Along the accumulators' columns a lane needs up to 16, so the warp pools them and shuffles.
template <class Element, bool kAlongColumns>
class VectorFragment {
 public:
  TORCHLASS_DEVICE void load(const VectorView<Element>& vector, int first, int lane) {
    const int low = first + (kAlongColumns ? 2 * lane : lane / 4);
    pair_ = vector.bits(low) | vector.bits(low + (kAlongColumns ? 1 : 8)) << 16;
  }

  // The values for the four registers of the subtile's 16x8 fragment number `fragment`.
  TORCHLASS_DEVICE Array<float, 4> values(int fragment, int lane) const {
    const uint32_t pair = kAlongColumns ? __shfl_sync(~0u, pair_, 4 * fragment + lane % 4) : pair_;
    const float low = Numeric<Element>::unpack(pair, 0), high = Numeric<Element>::unpack(pair, 1);
    return kAlongColumns ? Array<float, 4>{low, high, low, high}
                         : Array<float, 4>{low, low, high, high};
  }

 private:
  uint32_t pair_;
};

}  // namespace torchlass::epilogue
