// One instruction each. The special functions are good to about one part in 2**22.
#pragma once

#include <cmath>

#include "torchlass/core/macros.h"

namespace torchlass::arch {

TORCHLASS_HOST_DEVICE float exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::exp2(x);
#endif
}

TORCHLASS_HOST_DEVICE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

// A product that is never fused with a later addition.
TORCHLASS_HOST_DEVICE float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  const volatile float product = a * b;
  return product;
#endif
}

// Unlike fmaxf, it passes a NaN on.
TORCHLASS_HOST_DEVICE float maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

}  // namespace torchlass::arch
