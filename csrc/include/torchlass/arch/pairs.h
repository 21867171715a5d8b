// Instructions on several narrow values in one register.
#pragma once

#include <type_traits>

#include "torchlass/core/numeric.h"

namespace torchlass::arch {

// Each digit of `choice` picks one of the eight bytes, or with 8 added, that byte's sign.
TORCHLASS_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t choice) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(choice));
  return low;
}

template <class Element>
TORCHLASS_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (std::is_same_v<Element, bfloat16>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// Adding -0 changes nothing.
template <class Element>
TORCHLASS_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<Element>(a, b, 0x80008000);
}

// The first is the lowest byte. What is too large becomes the largest (sm_89).
TORCHLASS_DEVICE uint32_t round_to_e4m3(float a, float b, float c, float d) {
  uint32_t bytes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

// Two e4m3 values as a pair of float16 (sm_89).
TORCHLASS_DEVICE uint32_t widen_e4m3(uint16_t bytes) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return pair;
}

}  // namespace torchlass::arch
