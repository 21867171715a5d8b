#pragma once

#include <cstdint>

#include "torchlass/core/numeric.h"

namespace torchlass {

// Eight 16-bit elements: the widest access that one thread can make.
struct alignas(16) Chunk {
  static constexpr int kElements = 8;
  static constexpr int kBytes = 16;

  uint32_t words[4];

  // Reads `count` elements that lie `stride` apart, and leaves the rest zero.
  template <class Element>
  static TORCHLASS_HOST_DEVICE Chunk gather(const Element* source, int64_t stride, int count) {
    Chunk chunk{};
    TORCHLASS_UNROLL
    for (int i = 0; i < kElements; ++i) {
      const uint32_t bits = i < count ? bit_cast<uint16_t>(source[i * stride]) : 0;
      chunk.words[i / 2] |= bits << (i % 2 * 16);
    }
    return chunk;
  }

  // Writes the elements in [begin, end), in one access if that is all of them. `destination` is
  // where element 0 belongs, and is 16-byte aligned.
  template <class Element>
  TORCHLASS_HOST_DEVICE void store(Element* destination, int begin, int end) const {
    if (begin <= 0 && end >= kElements) {
      *reinterpret_cast<Chunk*>(destination) = *this;
    } else if (begin < kElements && end > 0) {
      TORCHLASS_UNROLL
      for (int i = 0; i < kElements; ++i) {
        const auto bits = static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16));
        if (i >= begin && i < end) destination[i] = bit_cast<Element>(bits);
      }
    }
  }

  // The eight elements that start `skip` (0 to 7) into `low` and continue in `high`. Selects stand
  // in for a run-time index, which would push the words to local memory.
  static TORCHLASS_HOST_DEVICE Chunk straddling(const Chunk& low, const Chunk& high, int skip) {
    uint32_t w[8];
    TORCHLASS_UNROLL
    for (int i = 0; i < 4; ++i) w[i] = low.words[i], w[i + 4] = high.words[i];
    TORCHLASS_UNROLL
    for (int i = 0; i < 6; ++i) w[i] = skip & 4 ? w[i + 2] : w[i];
    TORCHLASS_UNROLL
    for (int i = 0; i < 5; ++i) w[i] = skip & 2 ? w[i + 1] : w[i];
    Chunk chunk;
    TORCHLASS_UNROLL
    for (int i = 0; i < 4; ++i) {
      chunk.words[i] = static_cast<uint32_t>((uint64_t{w[i + 1]} << 32 | w[i]) >> (skip & 1) * 16);
    }
    return chunk;
  }
};

}  // namespace torchlass
