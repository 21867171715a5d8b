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

// `formula(row, col)` is asked only inside the extent.
inline void write_rounded(const pass::Rounded& to, Coord extent, auto formula) {
  const int rows = round_up(extent.row, kScaleBlock), cols = round_up(extent.col, kScaleBlock);
  std::vector<float> values(size_t(rows) * cols);
  const auto value = [&](int64_t row, int col) -> float& { return values[row * cols + col]; };
  for (int row = 0; row < extent.row; ++row) {
    for (int col = 0; col < extent.col; ++col) value(row, col) = formula(row, col);
  }
  for (int first = 0; to.sums && first < rows; first += pass::kSummedRows) {
    for (int col = 0; col < cols; ++col) {
      float& sum = to.sums[first / pass::kSummedRows * to.sums_stride + col] = 0;
      for (int row = first; row < first + pass::kSummedRows; ++row) sum += value(row, col);
    }
  }
  write_copy(to.plain, {rows, cols}, value);
  write_copy(to.transposed, {cols, rows}, [&](int row, int col) { return value(col, row); });
}

inline epilogue::Activated activated(epilogue::Activation activation, float x) {
  epilogue::Activated result;
  epilogue::with_activation(activation, [&](auto function) { result = function(x, 1); });
  return result;
}

inline void quantize(const pass::GivenMatrices& work) {
  for (int i = 0; i < pass::kMaxQuantized; ++i) {
    write_rounded(work.results[i], work.extents[i], [&](int row, int col) {
      const float x = element(work.inputs[i], row, col);
      return work.norm.statistics ? normalized(x, work.norm, row, col) : x;
    });
  }
}

inline void quantize(const pass::HiddenLayer& work) {
  keep(work.pre, work.extent, work.keeps[0]), keep(work.up, work.extent, work.keeps[1]);
  write_rounded({.plain = work.result}, work.extent, [&](int row, int col) {
    const float up = work.up ? element(work.up, row, col) : 1;
    return activated(work.activation, element(work.pre, row, col)).value * up;
  });
}

inline void quantize(const pass::HiddenGradients& work) {
  const auto pre = [&](int row, int col) {
    return activated(work.activation, element(work.pre, row, col));
  };
  const auto up = [&](int row, int col) { return work.up ? element(work.up, row, col) : 1; };
  write_rounded(work.of_pre, work.extent, [&](int row, int col) {
    return pre(row, col).gradient * element(work.gradient, row, col) * up(row, col);
  });
  write_rounded(work.of_up, work.extent, [&](int row, int col) {
    return pre(row, col).value * element(work.gradient, row, col);
  });
  write_rounded({.transposed = work.transposed_layer}, work.extent,
                [&](int row, int col) { return pre(row, col).value * up(row, col); });
}

}  // namespace torchlass::reference
