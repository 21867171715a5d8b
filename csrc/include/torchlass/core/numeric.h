#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>

#include "torchlass/core/macros.h"

namespace torchlass {

using float16 = __half;
using bfloat16 = __nv_bfloat16;
using float32 = float;

// A float in memory that is rounded to 10 bits of mantissa on its way to the tensor cores.
struct tfloat32 {
  float value;
};

template <class To, class From>
TORCHLASS_HOST_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// Converts between float and a storage type, rounding to nearest even. `Pair` is two neighbours.
template <class Element>
struct Numeric;

template <>
struct Numeric<float> {
  using Pair = float2;
  static TORCHLASS_HOST_DEVICE float widen(float x) { return x; }
  static TORCHLASS_HOST_DEVICE float round(float x) { return x; }
  static TORCHLASS_HOST_DEVICE Pair pack(float low, float high) { return {low, high}; }
};

template <>
struct Numeric<float16> {
  using Pair = uint32_t;
  static TORCHLASS_HOST_DEVICE float widen(float16 x) { return __half2float(x); }
  static TORCHLASS_HOST_DEVICE float16 round(float x) { return __float2half_rn(x); }
  static TORCHLASS_HOST_DEVICE Pair pack(float low, float high) {
    return bit_cast<Pair>(__floats2half2_rn(low, high));
  }
  static TORCHLASS_HOST_DEVICE float unpack(Pair pair, int which) {
    return widen(bit_cast<float16>(static_cast<uint16_t>(pair >> (16 * which))));
  }
};

template <>
struct Numeric<bfloat16> {
  using Pair = uint32_t;
  static TORCHLASS_HOST_DEVICE float widen(bfloat16 x) { return __bfloat162float(x); }
  static TORCHLASS_HOST_DEVICE bfloat16 round(float x) { return __float2bfloat16_rn(x); }
  static TORCHLASS_HOST_DEVICE Pair pack(float low, float high) {
    return bit_cast<Pair>(__floats2bfloat162_rn(low, high));
  }
  static TORCHLASS_HOST_DEVICE float unpack(Pair pair, int which) {
    return bit_cast<float>(which ? pair & 0xffff0000u : pair << 16);
  }
};

template <class Element>
TORCHLASS_HOST_DEVICE float to_float(Element x) {
  return Numeric<Element>::widen(x);
}

}  // namespace torchlass
