// What the quantizer must compute.
#pragma once

#include <vector>

#include "torchlass/core/shape.h"
#include "torchlass/launch/quantization.h"

namespace torchlass::reference {

// Writes the block's part of the first `rows` rows, and returns its scale.
inline float round_block(Coord first, Coord size, auto value, int rows, e4m3* to, int64_t stride) {
  const auto for_each = [&](auto body) {
    for (int i = 0; i < size.row * size.col; ++i)
      body(first.row + i / size.col, first.col + i % size.col);
  };
  float largest = 0;
  for_each([&](int row, int col) { largest = std::fmax(largest, std::fabs(value(row, col))); });
  const BlockScale scale(largest);
  for_each([&](int row, int col) {
    if (row < rows) to[row * stride + col] = Numeric<e4m3>::round(value(row, col) * scale.inverse);
  });
  return scale.value;
}

// `value(row, col)` is zero past the extent.
inline void write_copy(const pass::Float8Copy& copy, Coord extent, auto value) {
  if (!copy.values) return;
  for (int first = 0; first < round_up(extent.row, kScaleBlock); first += copy.scale_rows) {
    for (int start = 0; start < extent.col; start += kScaleBlock) {
      copy.scales[start / kScaleBlock * copy.scale_stride + first / copy.scale_rows] =
          round_block({first, start}, {copy.scale_rows, kScaleBlock}, value, copy.rows, copy.values,
                      copy.stride);
    }
  }
}

inline float element(const pass::Rows& of, int row, int col) {
  return of.element(of.offset(row) + col);
}

inline float element(const pass::KeptMatrix& of, int row, int col) {
  return to_float(*of.at(row, col)) * of.scale_at(row, col);
}

inline float normalized(float x, const pass::KnownNorm& norm, int row, int col) {
  const auto [mean, scale] = norm.statistics[row];
  const float factor = norm.weight ? norm.weight.element(col) + norm.weight_offset : 1;
  x = std::fma((x - mean) * scale, factor, norm.bias.element(col));
  if (norm.type == pass::Type::kBFloat16) return to_float(Numeric<bfloat16>::round(x));
  return norm.type == pass::Type::kFloat16 ? to_float(Numeric<float16>::round(x)) : x;
}

inline void keep(const pass::Rows& from, Coord extent, const pass::KeptMatrix& to) {
  constexpr int kSide = pass::kKeptBlock;
  const auto value = [&](int row, int col) {
    return row < extent.row && col < extent.col ? element(from, row, col) : 0;
  };
  for (int first = 0; to && first < round_up(extent.row, kScaleBlock); first += kSide) {
    for (int start = 0; start < to.stride; start += kSide) {
      to.scale_at(first, start) =
          round_block({first, start}, {kSide, kSide}, value, extent.row, to.values, to.stride);
    }
  }
}

inline void quantize(const pass::QuantizedMatrix& matrix, const pass::Quantization& work) {
  const int rows = round_up(matrix.rows, kScaleBlock), cols = round_up(matrix.cols, kScaleBlock);
  std::vector<float> values(size_t(rows) * cols);
  const auto value = [&](int64_t row, int col) -> float& { return values[row * cols + col]; };
  epilogue::with_activation(work.activation, [&](auto function) {
    for (int row = 0; row < matrix.rows; ++row) {
      for (int col = 0; col < matrix.cols; ++col) {
        float& x = value(row, col) = 1;
        const auto activate = [&](const auto& pre) {
          if (!pre) return;
          const epilogue::Activated result = function(element(pre, row, col), 1);
          x = matrix.takes_slope ? result.gradient : result.value;
        };
        activate(matrix.pre), activate(matrix.kept_pre);
        if (matrix.factor) x *= element(matrix.factor, row, col);
        if (matrix.kept_factor) x *= element(matrix.kept_factor, row, col);
        if (work.norm.statistics) x = normalized(x, work.norm, row, col);
      }
    }
  });
  for (int first = 0; matrix.sums && first < rows; first += pass::kSummedRows) {
    for (int col = 0; col < cols; ++col) {
      float& sum = matrix.sums[first / pass::kSummedRows * matrix.sums_stride + col] = 0;
      for (int row = first; row < first + pass::kSummedRows; ++row) sum += value(row, col);
    }
  }
  keep(matrix.pre, {matrix.rows, matrix.cols}, matrix.keeps[0]);
  keep(matrix.factor, {matrix.rows, matrix.cols}, matrix.keeps[1]);
  write_copy(matrix.plain, {rows, cols}, value);
  write_copy(matrix.transposed, {cols, rows}, [&](int row, int col) { return value(col, row); });
}

}  // namespace torchlass::reference
