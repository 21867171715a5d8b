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

// A matrix that only this pass reads again, with rows of whole blocks. A scale serves a square of
// kKeptBlock, which is what one thread holds.
inline constexpr int kKeptBlock = 8;
struct KeptMatrix {
  e4m3* values = nullptr;
  float* scales;
  int64_t stride;

  TORCHLASS_HOST_DEVICE explicit operator bool() const { return values != nullptr; }
  TORCHLASS_HOST_DEVICE e4m3* at(int row, int col) const { return values + row * stride + col; }
  TORCHLASS_HOST_DEVICE float& scale_at(int row, int col) const {
    return scales[(row / kKeptBlock * stride + col) / kKeptBlock];
  }
};

// A norm whose statistics are known. See pass::Norm.
struct KnownNorm {
  const Statistics* statistics = nullptr;
  Rows weight, bias;
  float weight_offset;
  // The result is rounded to it, so that the bits are those of a norm that runs by itself.
  Type type;
};

// The product of `factor`, `kept_factor` and the activation of `pre` or `kept_pre`, or its slope.
// Without an activation it is `factor` alone.
struct QuantizedMatrix {
  int rows, cols;
  Rows pre, factor;
  KeptMatrix kept_pre, kept_factor;
  bool takes_slope;
  // If given, where `pre` and `factor` are kept.
  Array<KeptMatrix, 2> keeps;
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
