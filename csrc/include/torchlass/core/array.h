#pragma once

#include "torchlass/core/macros.h"

namespace torchlass {

// A fixed-size array that device code can index. It may be empty.
template <class T, int kCount>
struct Array {
  static constexpr int kSize = kCount;

  T items[kCount > 0 ? kCount : 1];

  TORCHLASS_HOST_DEVICE constexpr T& operator[](int i) { return items[i]; }
  TORCHLASS_HOST_DEVICE constexpr const T& operator[](int i) const { return items[i]; }
};

}  // namespace torchlass
