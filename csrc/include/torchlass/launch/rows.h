// What a caller says to the passes that work on short rows: norms, rotations and weighted sums.
#pragma once

#include "torchlass/core/array.h"
#include "torchlass/core/numeric.h"
#include "torchlass/epilogue/activations.h"

namespace torchlass::pass {

enum class Type { kFloat16, kBFloat16, kFloat32 };

// A block holds a row in registers, and a part of a warp holds a head.
inline constexpr int kMaxRowWidth = 8192, kMaxHeadWidth = 256;
// For a norm with a Summand or a NormGate.
inline constexpr int kMaxFusedWidth = 4096;

// Contiguous rows that start on 16 bytes, and have a multiple of eight elements.
struct Rows {
  void* data = nullptr;
  Type type = Type::kFloat16;
  // From the outermost dimension to the one before the row's.
  Array<int64_t, 3> strides{};

  TORCHLASS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  TORCHLASS_HOST_DEVICE bool is_wide() const { return type == Type::kFloat32; }

  TORCHLASS_HOST_DEVICE char* at(int64_t offset) const {
    return static_cast<char*>(data) + offset * (is_wide() ? 4 : 2);
  }
  TORCHLASS_HOST_DEVICE int64_t offset(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return i * strides[0] + j * strides[1] + k * strides[2];
  }

  // Calls `body` with a pointer of the elements' type.
#pragma nv_exec_check_disable
  TORCHLASS_HOST_DEVICE void with_elements(int64_t offset, auto body) const {
    if (type == Type::kFloat16) body(reinterpret_cast<float16*>(at(offset)));
    if (type == Type::kBFloat16) body(reinterpret_cast<bfloat16*>(at(offset)));
    if (type == Type::kFloat32) body(reinterpret_cast<float*>(at(offset)));
  }

  // Zero if the tensor is left out.
  TORCHLASS_HOST_DEVICE float element(int64_t offset) const {
    float value = 0;
    if (data) with_elements(offset, [&](auto* from) { value = to_float(*from); });
    return value;
  }
  TORCHLASS_HOST_DEVICE void set_element(int64_t offset, float value) const {
    with_elements(offset,
                  [&]<class Element>(Element* to) { *to = Numeric<Element>::round(value); });
  }
};

// Contiguous tensors, each as one row. Those past the last have no elements.
struct Cast {
  Rows from, to;
  int64_t count;
};
inline constexpr int kMaxCasts = 15;
using Casts = Array<Cast, kMaxCasts>;

struct Statistics {
  float mean, inverse_deviation;
};

// (input - mean) / deviation * (weight + weight_offset) + bias + addend. Without `centers` the mean
// counts as zero. A weight that is left out is one, and other inputs are zero. With no output, it
// finds only the statistics.
struct Norm {
  int rows, width;
  // The rows divide equally among this many samples. The weight, the bias and their gradients have
  // a row for each sample.
  int samples = 1;
  Rows input, weight, bias, addend, output;
  Statistics* statistics;
  float epsilon, weight_offset;
  bool centers;
};

// The norm's `output` gets the input's gradient plus `addend`, unless it is left out. `result`
// gets forward's output again, without any addend, so that forward need not keep it.
struct NormGradient {
  Norm norm;
  Rows gradient, of_weight, of_bias, result;
};

// factor * branch, as a term of `sum`. In backward, `of_branch` gets the sum's gradient times the
// factor, and times dropout's mask if there is one. The mask is contiguous and starts on 8 bytes.
// A norm that is given one normalises `input` plus this term. Its backward has the sum as `input`,
// and needs an `output`.
struct Summand {
  Rows branch, sum, of_branch;
  const bool* mask;
  float factor;
};

// stream + summand * scale. The scale has a row for each sample, or is left out. Backward reads the
// sum's `gradient`, and the branch only for `of_scale`.
struct Residual {
  int rows, width, samples;
  Summand summand;
  Rows stream, scale, gradient, of_scale;
};

// A norm that is given one multiplies its result by activation(values).
struct NormGate {
  Rows values, of_values;
  epilogue::Activation activation;
};

// Queries or keys, as [batch, head, position, column].
struct Heads {
  int count;
  // With a weight, each head goes through an RMSNorm first.
  Rows input, weight, output;
  // For backward, whose `output` is the input's gradient. It reads `input` only for a norm.
  Rows gradient, of_weight;
};

// x * cos + turned(x) * sin on each head's first `rotated` columns. Column i is paired with
// i + rotated / 2, or if `interleaved` with its neighbour. A pair (a, b) is turned to (-b, a).
struct Rotation {
  int batches, positions, width, rotated;
  Array<Heads, 2> heads;
  // As [batch, position, column].
  Rows cos, sin;
  float epsilon, weight_offset;
  bool interleaved;

  TORCHLASS_HOST_DEVICE int partner_of(int col) const {
    return interleaved ? col ^ 1 : col + (col < rotated / 2 ? rotated : -rotated) / 2;
  }
};

// Row `index[i]` of a matrix, or row `i` if there is no index, times `factors[i * factor_stride]`.
struct RowTerm {
  Rows matrix;
  const int64_t* index;
  const float* factors;
  int factor_stride;
};

// The output's rows are the two terms' sums, and follow the first's index. With such an index the
// output is the first matrix, and no two rows whose second factor is not zero may share a place.
// Unless `is_aligned`, rows may start anywhere and have any width.
struct RowSum {
  int rows, width;
  Array<RowTerm, 2> terms;
  Rows output;
  bool is_aligned;
};

}  // namespace torchlass::pass
