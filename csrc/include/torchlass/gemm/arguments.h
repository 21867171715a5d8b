// What a caller says of a GEMM. Each kernel lowers it once, on the host, to its own Params.
#pragma once

#include <cuda_runtime_api.h>

#include "torchlass/epilogue/output_op.h"

namespace torchlass::gemm {

// The Hopper kernel's float32 tiles are this deep. At full precision its B is in pieces: each row
// holds, for every such stretch of K, the stretch's three bfloat16 pieces in turn.
inline constexpr int kFloatDepth = 32;

struct Operand {
  // M by K for A, and N by K for B, whichever is contiguous.
  TensorView<const void> view;
  Major major = Major::kK;
};

// Asks for one operand's sums along K too. If K is split, they are float, and each part fills its
// own row, padded to a multiple of four.
struct OperandSums {
  void* destination = nullptr;
  bool is_float = false, of_b = false;
};

// output = functor(A * transpose(B))
struct Arguments {
  Operand a, b;
  epilogue::Arguments epilogue;
  // Of the same shapes and majors. A functor with two accumulators gets A * transpose(second B) as
  // its second. A kernel with two products adds second A * transpose(second B) to the first.
  Operand second_a, second_b;
  OperandSums sums;

  const Operand& operand(bool is_b, int index) const {
    return index == 0 ? (is_b ? b : a) : (is_b ? second_b : second_a);
  }
  int depth() const { return a.view.extent.col; }
};

// How an operand should use L2. Hopper only.
struct Caching {
  // K tiles to prefetch while the stream's previous kernel still runs.
  int prefetch_steps = 0;
  // It is read once, so it should not push anything else out.
  bool evict_first = false;
};

// The run-time choices, all in the output's orientation.
struct Schedule {
  // Blocks along M and N that share operand tiles by multicast.
  Coord cluster{1, 1};
  // Parts of K that are summed inside a cluster.
  int cluster_splits = 1;
  // Parts of K that each go to their own plane of the output: plane = slice * batches + batch.
  int slices = 1;
  // Tiles are visited in bands that are this many clusters high, or wide if `column_bands`.
  int band = 8;
  bool column_bands = false;
  Caching a, b;
  // The next kernel is admitted this many K tiles before a block's first tile ends. Zero is at
  // once.
  int admit_next_steps = 0;
  // Whether a portable kernel overlaps its launch with the stream's previous one, as Hopper's
  // always does. It must have been compiled for compute_90 or later.
  bool start_early = false;
  // If set, tiles go to whichever block is free. Zero before and after, and private to the stream.
  unsigned* tile_counter = nullptr;
};

// What the host can do with one compiled kernel.
struct Kernel {
  const char* name;
  // How many clusters of this size the current device holds at once. Call it once per device before
  // launching: it also raises the kernel's shared memory limit there.
  int (*prepare)(int cluster_size);
  void (*launch)(const Arguments&, const Schedule&, int resident_clusters, cudaStream_t);
};

}  // namespace torchlass::gemm
