#pragma once

#include <cstdint>

#include "torchlass/core/macros.h"

namespace torchlass {

// Division of numbers below 2**31 by a multiplication that the host prepares. A GPU has no integer
// divider, and a block's first tile would wait a microsecond for the divisions that locate it.
class Divisor {
 public:
  struct Result {
    int quotient, remainder;
  };

  Divisor() : Divisor(1) {}
  explicit Divisor(int value) : value_(value), shift_(31) {
    while (int64_t{1} << (shift_ - 31) < value) ++shift_;
    multiplier_ = ((uint64_t{1} << shift_) + value - 1) / value;
  }

  TORCHLASS_HOST_DEVICE Result divide(int dividend) const {
    const int quotient = uint64_t{static_cast<uint32_t>(dividend)} * multiplier_ >> shift_;
    return {quotient, dividend - quotient * value_};
  }

 private:
  int value_, shift_;
  uint32_t multiplier_;
};

}  // namespace torchlass
