#pragma once

#include "torchlass/core/macros.h"

namespace torchlass {

// The XOR pattern that TMA and wgmma apply to rows of `kRowBytes`. It spreads a column of 16-byte
// chunks over all banks. It acts on address bits, so a tile must start on a multiple of `kPeriod`.
template <int kRowBytes>
struct Swizzle {
  static_assert(kRowBytes == 32 || kRowBytes == 64 || kRowBytes == 128);
  static constexpr int kBytes = kRowBytes;
  static constexpr int kPeriod = 8 * kRowBytes;

  static TORCHLASS_HOST_DEVICE constexpr unsigned apply(unsigned offset) {
    return offset ^ ((offset >> 7 & (kRowBytes / 16 - 1)) << 4);
  }
};

}  // namespace torchlass
