#pragma once

#include <cstdint>

#include "torchlass/core/shape.h"

namespace torchlass::warp {

// How wgmma is told where an OperandTile lies. Addresses and distances are in units of 16 bytes.
template <class Tile>
class Descriptor {
 public:
  TORCHLASS_HOST_DEVICE explicit Descriptor(uint32_t shared_address)
      : low_((shared_address & 0x3FFFF) >> 4 | kBoxDistance << 16) {}

  TORCHLASS_HOST_DEVICE uint64_t at(int mn, int k) const {
    return uint64_t{kHigh} << 32 | (low_ + (Tile::offset(Tile::stored_at(mn, k)) >> 4));
  }

 private:
  static constexpr int kRowBytes = Tile::Swizzle::kBytes;
  // The "leading byte offset". A K-major instruction stays inside one box, and ignores it.
  static constexpr uint32_t kBoxDistance = Tile::kTransposed ? Tile::kBoxBytes >> 4 : 1;
  // The "stride byte offset".
  static constexpr uint32_t kEightRowsDistance = 8 * kRowBytes >> 4;
  static constexpr uint32_t kSwizzleMode = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : 3;
  static constexpr uint32_t kHigh = kEightRowsDistance | kSwizzleMode << 30;

  uint32_t low_;
};

}  // namespace torchlass::warp
