#pragma once

#include "torchlass/core/macros.h"

namespace torchlass {

inline constexpr int kWarpSize = 32;

template <int M, int N, int K = 1>
struct Shape {
  static constexpr int kM = M, kN = N, kK = K;
};

struct Coord {
  int row = 0, col = 0;

  TORCHLASS_HOST_DEVICE constexpr Coord operator+(Coord other) const {
    return {row + other.row, col + other.col};
  }
  TORCHLASS_HOST_DEVICE constexpr Coord transposed_if(bool transpose) const {
    return transpose ? Coord{col, row} : *this;
  }
  bool operator==(const Coord&) const = default;
};

// The dimension of a GEMM operand that is contiguous in memory.
enum class Major { kK, kMN };
// Those that a kernel is built for.
enum class Majors { kK, kMN, kEither };

template <class T>
TORCHLASS_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
TORCHLASS_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
TORCHLASS_HOST_DEVICE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
TORCHLASS_HOST_DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

// The largest power of two that divides `value`, up to `limit`.
TORCHLASS_HOST_DEVICE constexpr int power_of_two_factor(int value, int limit) {
  return smaller(value & -value, limit);
}

}  // namespace torchlass
