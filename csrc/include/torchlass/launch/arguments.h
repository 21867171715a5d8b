// What a caller says of a GEMM. Each kernel lowers it once, on the host, to its own Params.
#pragma once

#include <cuda_runtime_api.h>

#include "torchlass/core/packing.h"
#include "torchlass/core/status.h"
#include "torchlass/epilogue/arguments.h"

namespace torchlass::gemm {

// The Hopper kernel's float32 tiles are this deep. At full precision its B is in pieces: each row
// holds, for every such stretch of K, the stretch's three bfloat16 pieces in turn.
inline constexpr int kFloatDepth = 32;

struct Operand {
  // M by K for A, and N by K for B, whichever is contiguous.
  TensorView<const void> view;
  Major major = Major::kK;
  // If the view is of pieces: the floats that they came from.
  TensorRef<const void> unsplit;
  // Whether a tile may start on any row, and not only on a multiple of its height.
  bool has_any_origin = false;
  // Rows past the last that may be read, which is quicker than having TMA fill them with zeros.
  int spare_rows = 0;
  // For a kernel that gathers, in device memory: which row of the view's memory each row is.
  const int64_t* picks = nullptr;
  // For FP8: its format, and the scales of its blocks, if any. A block is 128 along K by
  // `scale_rows`.
  bool is_e5m2 = false;
  TensorRef<const float> scales;
  int scale_rows = 1;
  // For a packed weight, whose view's columns are then bytes.
  Packing packing;
};

// Asks for one operand's sums along K too. If K is split, they are float, and each part fills its
// own row, padded to a multiple of four.
struct OperandSums {
  void* destination = nullptr;
  bool is_float = false, of_b = false;
};

inline constexpr int kMaxSegments = 4;

// epilogue(A * transpose(B))
struct Arguments {
  Operand a, b;
  epilogue::Arguments epilogue;
  // An Op with two accumulators gets A * transpose(this) as its second. It lies as B does.
  Operand stacked_b;
  // Segments along K, whose products are added to the first. Each has its own depth, and the
  // first's majors.
  int segments = 1;
  Array<Operand, kMaxSegments - 1> more_a, more_b, more_stacked_b;
  // The next segment along N or M: a GEMM with its own B or A and its own outputs, in the same
  // launch.
  const Arguments* beside = nullptr;
  OperandSums sums;
  // For the schedulers of leading.h, in device memory: how much of M, or of K, is wanted.
  const int *leading_rows = nullptr, *leading_depth = nullptr;
  // For a grouped scheduler, in device memory: where each group of A's rows ends, or of K.
  const int* group_ends = nullptr;
  int groups = 0;

  // The A or B with this index, counting through the segments along K. In each, a stacked B follows
  // B. For a segment that is not there, it returns the first segment's.
  const Operand& operand(bool is_b, int index) const {
    const int each = is_b && stacked_b.view.extent.row > 0 ? 2 : 1, segment = index / each;
    if (segment == 0 || segment >= segments) return !is_b ? a : index % each ? stacked_b : b;
    return (!is_b ? more_a : index % each ? more_stacked_b : more_b)[segment - 1];
  }

  int depth(int segment = 0) const { return operand(false, segment).view.extent.col; }

  // Each segment takes whole tiles of K.
  int steps(int tile_depth, int first_segments = kMaxSegments) const {
    int total = 0;
    for (int i = 0; i < smaller(segments, first_segments); ++i)
      total += ceil_div(depth(i), tile_depth);
    return total;
  }
};

// Numbers the K tiles of all segments in one run.
template <int kSegments>
class SegmentSteps {
 public:
  struct Location {
    int segment, step;
  };

  SegmentSteps() = default;
  SegmentSteps(const Arguments& args, int tile_depth) {
    require(args.segments <= kSegments, "this kernel has fewer segments along K");
    for (int i = 0; i < kSegments; ++i) ends_[i] = args.steps(tile_depth, i + 1);
  }

  TORCHLASS_HOST_DEVICE int begin(int segment) const {
    return segment > 0 ? ends_[segment - 1] : 0;
  }
  TORCHLASS_HOST_DEVICE int end(int segment) const { return ends_[segment]; }

  TORCHLASS_HOST_DEVICE Location locate(int step) const {
    Location found{0, step};
    TORCHLASS_UNROLL
    for (int i = 1; i < kSegments; ++i) {
      if (step >= begin(i)) found = {i, step - begin(i)};
    }
    return found;
  }

 private:
  Array<int, kSegments> ends_;
};

// How an operand should use L2. Hopper only.
struct Caching {
  // K tiles to prefetch while the stream's previous kernel still runs.
  int prefetch_steps = 0;
  // It is read once, so it should not push anything else out.
  bool evict_first = false;
};

// See scheduler::StreamK.
struct StreamSchedule {
  // A tile may be cut into this many parts of K. With one, the rest is not needed.
  int most_parts = 1;
  // The clusters that run at once.
  int clusters = 1;
  // The kernel's `stream_bytes` for each of their blocks.
  void* workspace = nullptr;
  // Tells a live count from a workspace's old contents. It is random, but its low byte is zero.
  uint64_t token = 0;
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
  // The length of the kernel's ring, and the room that the staged epilogue has for its slots.
  int stages = 0;
  epilogue::StagingSlots slots;
  // Whether a portable kernel overlaps its launch with the stream's previous one, as Hopper's
  // always does. It must have been compiled for compute_90 or later.
  bool start_early = false;
  // If set, tiles go to whichever block is free. Zero before and after, and private to the stream.
  unsigned* tile_counter = nullptr;
  StreamSchedule stream;
};

// What the host can do with one compiled kernel.
struct Kernel {
  const char* name;
  // How many clusters of this size the current device holds at once. Call it once per device before
  // launching: it also raises the kernel's shared memory limit there.
  int (*prepare)(int cluster_size);
  void (*launch)(const Arguments&, const Schedule&, int resident_clusters, cudaStream_t);
  // A reduction leaves one partial result for each stretch of this many rows, or columns.
  Coord reduction_span;
  int stream_bytes = 0;
};

}  // namespace torchlass::gemm
