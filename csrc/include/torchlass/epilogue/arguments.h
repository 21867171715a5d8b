#pragma once

#include "torchlass/core/array.h"
#include "torchlass/core/tensor_ref.h"
#include "torchlass/epilogue/activations.h"

namespace torchlass::epilogue {

inline constexpr int kMaxTensors = 3, kMaxColumnVectors = 2, kMaxReductions = 4;

struct Scalars {
  float alpha = 1, beta = 0;
  Activation activation = Activation::kRelu;
  Array<float, 8> user{};
};

// An epilogue's tensors, whose types its Op knows. Any of them may be left out.
struct Arguments {
  Coord extent;
  int batches = 1;
  // Outputs have contiguous rows.
  Array<TensorRef<void>, kMaxTensors> outputs;
  Array<TensorRef<const void>, kMaxTensors> sources, row_vectors;
  Array<TensorRef<const void>, kMaxColumnVectors> column_vectors;
  Array<float*, kMaxReductions> reductions{};
  Scalars scalars;
  // Picks the second Op of a kernel that has one for float32 outputs.
  bool float_output = false;
  // Whether the outputs' rows may be overwritten up to the next multiple of eight columns.
  bool padded_outputs = false;

  // The columns that a store may write. TMA needs them to fill whole units of 16 bytes.
  int writable_cols() const { return padded_outputs ? round_up(extent.col, 8) : extent.col; }
};

// Whether a tensor map can describe an output or a source. It cannot broadcast.
template <class Void>
bool suits_tma(const TensorRef<Void>& ref, int cols, int batches, int element_bytes) {
  return ref.rows_aligned_to(16 / element_bytes, element_bytes) &&
         cols % (16 / element_bytes) == 0 && ref.stride.row >= cols &&
         (batches == 1 || ref.stride.batch);
}

// How many subtiles each warp has room for in shared memory, on their way out and on their way in.
struct StagingSlots {
  int stores = 2, sources = 2;
};

}  // namespace torchlass::epilogue
