// What a caller says to the pass that rounds matrices to e4m3, in blocks with a scale each.
#pragma once

#include "torchlass/core/float8.h"
#include "torchlass/epilogue/activations.h"
#include "torchlass/launch/rows.h"

namespace torchlass::pass {

// An operand of an FP8 GEMM. Its rows are filled up to a whole block with zeros.
struct Float8Copy {
  e4m3* values = nullptr;
  // As [block along the row, row / scale_rows], for whole blocks of rows.
  float* scales;
  int64_t stride, scale_stride;
  // These many are written. Those past the matrix's own are zeros.
  int rows;
  // 1 or kScaleBlock.
  int scale_rows;
};

// What a Float8Copy in strips has written.
struct Float8Rows {
  const e4m3* values = nullptr;
  const float* scales;
  int64_t stride, scale_stride;

  TORCHLASS_HOST_DEVICE explicit operator bool() const { return values != nullptr; }
  TORCHLASS_HOST_DEVICE const e4m3* at(int row, int col) const {
    return values + row * stride + col;
  }
  TORCHLASS_HOST_DEVICE float scale_at(int row, int col) const {
    return scales[col / kScaleBlock * scale_stride + row];
  }
};

// A norm whose statistics are known. See pass::Norm.
struct KnownNorm {
  const Statistics* statistics = nullptr;
  Rows weight, bias;
  float weight_offset;
  // The result is rounded to it, so that the bits are those of a norm that runs by itself.
  Type type;

  TORCHLASS_HOST_DEVICE float rounded(float x) const {
    if (type == Type::kBFloat16) return to_float(Numeric<bfloat16>::round(x));
    return type == Type::kFloat16 ? to_float(Numeric<float16>::round(x)) : x;
  }
};

// The product of two factors and of the activation of either `pre`, or its slope. With no `pre`, it
// is `factor` alone.
struct QuantizedMatrix {
  int rows, cols;
  Rows pre, factor;
  Float8Rows rounded_pre, rounded_factor;
  bool takes_slope;
  // Either may be left out.
  Float8Copy plain, transposed;
  // If given, the unrounded sums of each column, in one row for every kSummedRows of the matrix.
  float* sums;
  int64_t sums_stride;
};

inline constexpr int kMaxQuantized = 3, kSummedRows = 32;

struct Quantization {
  int count;
  Array<QuantizedMatrix, kMaxQuantized> matrices;
  epilogue::Activation activation;
  // If it has statistics, every matrix goes through it.
  KnownNorm norm;
};

}  // namespace torchlass::pass
