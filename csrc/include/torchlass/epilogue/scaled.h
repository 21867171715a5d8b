// The functor of FP8 GEMMs whose scales serve all of K.
#pragma once

#include "torchlass/epilogue/functors.h"

namespace torchlass::epilogue {

struct Scaled : Elementwise<Scaled> {
  static constexpr bool kCheap = true;

  static TORCHLASS_HOST_DEVICE Values<1> element(const Scalars&, float sum, float bias,
                                                 float of_column, float of_row) {
    return {fmaf(sum * of_row, of_column, bias)};
  }
};

}  // namespace torchlass::epilogue
