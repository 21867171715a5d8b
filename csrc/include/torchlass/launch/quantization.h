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

// The product of two factors and of the activation of `pre`, or its slope. Any may be left out.
struct QuantizedMatrix {
  int rows, cols;
  Rows pre;
  Array<Rows, 2> factors;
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
};

}  // namespace torchlass::pass
