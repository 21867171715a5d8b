// A family's epilogue as a pass of its own, over sums that another library's GEMM has left.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>
#include <span>

#include "torchlass/epilogue/arguments.h"

namespace torchlass::pass {

// The sums of one block of the output.
struct BlockSums {
  // A block starts on a multiple of this many rows and columns.
  static constexpr int kUnit = 256;

  // One for each accumulator. They start at the block's origin, in rows padded to whole quads.
  Array<TensorRef<const void>, 2> products;
  // Whether they are bfloat16, and not float32.
  bool are_rounded = false;
  Coord origin, extent;
  int first_batch, batches;
  // If given, in device memory: how many of the block's rows to finish.
  const int* wanted_rows = nullptr;
  // If given, in device memory: where each batch's part of K ends. An empty part's sums are zeros.
  const int* depth_ends = nullptr;
};

struct Finisher {
  const char* name;
  // Whether the functor is alpha * sum + bias + beta * source, which a BLAS can apply by itself.
  bool is_linear;
  // As for a gemm::Kernel: a reduction gets one row of partial results for each such stretch.
  Coord reduction_span;
  // The arguments describe the whole output. With no stream, the host runs the same code.
  void (*run)(const epilogue::Arguments&, const BlockSums&, std::optional<cudaStream_t>);
};

// Each generated source file defines one of these, as with gemm::Registration.
struct __attribute__((visibility("default"))) FinisherRegistration {
  explicit FinisherRegistration(std::span<const Finisher> finishers);
};

}  // namespace torchlass::pass
