// float32 as three bfloat16 pieces, which tensor cores multiply exactly.
#pragma once

#include "torchlass/core/array.h"
#include "torchlass/core/numeric.h"

namespace torchlass {

inline constexpr int kPieces = 3;

// bfloat16 ends 16 bits sooner than float32's subnormals, so floats are scaled up before they are
// split. With this much even the least has a normal first piece. What overflows is computed again
// (mainloop/recompute.h).
inline constexpr float kPieceScale = 0x1p24f, kProductUnscale = 1 / (kPieceScale * kPieceScale);

// Two scaled floats' pieces, as pairs, largest first. They sum to those exactly. The first
// piece is truncated. The second is rounded, so that the third has either sign and the products
// that are left out have no bias.
TORCHLASS_HOST_DEVICE Array<uint32_t, kPieces> split_pair(float low, float high) {
  const auto truncate = [](float low, float high) {
#ifdef __CUDA_ARCH__
    return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
#else
    return bit_cast<uint32_t>(low) >> 16 | (bit_cast<uint32_t>(high) & 0xffff0000u);
#endif
  };
  const auto top = [](float x) { return bit_cast<float>(bit_cast<uint32_t>(x) & 0xffff0000u); };
  using Half = Numeric<bfloat16>;
  const float rest_low = low - top(low), rest_high = high - top(high);
  const uint32_t second = Half::pack(rest_low, rest_high);
  return {truncate(low, high), second,
          truncate(rest_low - Half::unpack(second, 0), rest_high - Half::unpack(second, 1))};
}

// Calls `body(piece of a, piece of b, is_first)` for the six products that reach float32's last
// bit. Tensor cores truncate each sum, so the small products come first, while the sum is small.
template <class Body>
TORCHLASS_HOST_DEVICE void for_each_product(Body body) {
  TORCHLASS_UNROLL
  for (int rank = kPieces - 1; rank >= 0; --rank) {
    TORCHLASS_UNROLL
    for (int a = 0; a <= rank; ++a) body(a, rank - a, rank == kPieces - 1 && a == 0);
  }
}

}  // namespace torchlass
