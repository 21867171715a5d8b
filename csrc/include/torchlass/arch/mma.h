#pragma once

#include <type_traits>

#include "torchlass/core/numeric.h"
#include "torchlass/core/shape.h"

namespace torchlass::arch {

// The tensor-core instruction of sm_80 and later: operands in registers, fp32 accumulators.
template <class Element>
struct MmaSync {
  using WarpShape = Shape<16, 8, 32 / sizeof(Element)>;

  static TORCHLASS_DEVICE void mma(float* d, const uint32_t* a, const uint32_t* b) {
#define TORCHLASS_MMA(depth, type)                                  \
  asm("mma.sync.aligned.m16n8k" depth ".row.col.f32." type "." type \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"  \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (std::is_same_v<Element, float16>) {
      TORCHLASS_MMA("16", "f16");
    } else if constexpr (std::is_same_v<Element, bfloat16>) {
      TORCHLASS_MMA("16", "bf16");
    } else {
      static_assert(std::is_same_v<Element, tfloat32>, "mma.sync has no such type");
      TORCHLASS_MMA("8", "tf32");
    }
#undef TORCHLASS_MMA
  }
};

// The instruction itself would truncate.
TORCHLASS_DEVICE uint32_t round_to_tf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

}  // namespace torchlass::arch
