// Copies an operand with any strides to rows that TMA and cp.async can read.
#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/core/chunk.h"
#include "torchlass/core/tensor_ref.h"
#include "torchlass/launch/launch.h"

namespace torchlass::pass {

// Eight elements of a row, from `col` on. A contiguous row is read in aligned chunks and shifted,
// except at its ends, where a whole chunk would reach outside it.
TORCHLASS_HOST_DEVICE Chunk load_unaligned(const uint16_t* row, int64_t stride, int col, int cols) {
  constexpr int kElements = Chunk::kElements;
  const int skip = reinterpret_cast<uintptr_t>(row) / sizeof(uint16_t) % kElements;
  if (stride != 1 || col < skip || col - skip + 2 * kElements > cols) {
    return Chunk::gather(row + col * stride, stride, cols - col);
  }
  const Chunk* chunks = reinterpret_cast<const Chunk*>(row + col - skip);
  return Chunk::straddling(Chunk(chunks[0]), Chunk(chunks[1]), skip);
}

struct AlignerParams {
  static constexpr int kChunksPerLane = 4;
  static constexpr int kSegmentCols = kChunksPerLane * kWarpSize * Chunk::kElements;
  static constexpr int kWarps = 4;

  TensorView<const uint16_t> from;
  TensorRef<uint16_t> to;
  unsigned segments_per_row, segments;
};

// Each warp copies one segment of one row. The padding up to a whole chunk becomes zeros.
template <class Params = AlignerParams>
__global__ void align_rows(const __grid_constant__ Params params) {
  const unsigned segment = blockIdx.x * Params::kWarps + threadIdx.x / kWarpSize;
  const unsigned flat_row = segment / params.segments_per_row, rows = params.from.extent.row;
  const int batch = flat_row / rows, row = flat_row % rows, cols = params.from.extent.col;
  const int first = segment % params.segments_per_row * Params::kSegmentCols +
                    threadIdx.x % kWarpSize * Chunk::kElements;
  const uint16_t* from = params.from.ref.pointer(batch, {row, 0});
  uint16_t* to = params.to.pointer(batch, {row, 0});
  arch::wait_for_previous_kernel();
  arch::admit_next_kernel();
  if (segment >= params.segments) return;

  Chunk chunks[Params::kChunksPerLane];
  TORCHLASS_UNROLL
  for (int i = 0; i < Params::kChunksPerLane; ++i) {
    const int col = first + i * kWarpSize * Chunk::kElements;
    if (col < cols) chunks[i] = load_unaligned(from, params.from.ref.stride.col, col, cols);
  }
  TORCHLASS_UNROLL
  for (int i = 0; i < Params::kChunksPerLane; ++i) {
    const int col = first + i * kWarpSize * Chunk::kElements;
    if (col < cols) *reinterpret_cast<Chunk*>(to + col) = chunks[i];
  }
}

inline void launch_aligner(const TensorView<const uint16_t>& from, const TensorRef<uint16_t>& to,
                           bool start_early, cudaStream_t stream) {
  const unsigned per_row = ceil_div(from.extent.col, AlignerParams::kSegmentCols);
  const int64_t segments = int64_t{from.batches} * from.extent.row * per_row;
  require(segments <= INT32_MAX, "an unaligned operand may have at most 2**31 rows");
  const int blocks = ceil_div<int64_t>(segments, AlignerParams::kWarps);
  gemm::launch(
      align_rows<>, {from, to, per_row, unsigned(segments)},
      {.blocks = blocks, .threads = AlignerParams::kWarps * kWarpSize, .start_early = start_early},
      stream);
}

}  // namespace torchlass::pass
