// What a caller says to the pass that rounds matrices to e4m3, in blocks with a scale each.
#pragma once

#include <variant>

#include "torchlass/core/float8.h"
#include "torchlass/core/shape.h"
#include "torchlass/epilogue/activations.h"
#include "torchlass/launch/rows.h"

namespace torchlass::pass {

// An operand of an FP8 GEMM. Its rows are filled up to a whole block with zeros.
struct Float8Copy {
  e4m3* values = nullptr;
  // As [block along the row, row / scale_rows], for whole blocks of rows.
  float* scales;
  int64_t stride, scale_stride;
  // This many rows are written. Those past the matrix's own are zeros.
  int rows;
  // The rows that share a scale: 1 ("in strips") or kScaleBlock ("in squares").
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

inline constexpr int kMaxQuantized = 3, kSummedRows = 32;

// What is written of one matrix. Any part may be left out.
struct Rounded {
  Float8Copy plain, transposed;
  // The unrounded sums of each column, in one row for every kSummedRows of the matrix.
  float* sums = nullptr;
  int64_t sums_stride;
};

// Matrices as they are, or after a norm if that has statistics. Those past the last are empty.
struct GivenMatrices {
  Array<Coord, kMaxQuantized> extents;
  Array<Rows, kMaxQuantized> inputs;
  KnownNorm norm;
  Array<Rounded, kMaxQuantized> results;
};

// activation(pre) * up, in strips. A missing `up` is one.
struct HiddenLayer {
  Coord extent;
  epilogue::Activation activation;
  Rows pre, up;
  // If given, where `pre` and `up` are kept for backward.
  Array<KeptMatrix, 2> keeps;
  Float8Copy result;
};

// That layer's backward. A missing `gradient` is zero.
struct HiddenGradients {
  Coord extent;
  epilogue::Activation activation;
  Rows gradient;
  KeptMatrix pre, up;
  Rounded of_pre, of_up;
  // Gets the transpose of forward's result, computed again, in squares.
  Float8Copy transposed_layer;
};

using Quantization = std::variant<GivenMatrices, HiddenLayer, HiddenGradients>;

}  // namespace torchlass::pass
