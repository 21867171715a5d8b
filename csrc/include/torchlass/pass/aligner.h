// Copies an operand with any strides to rows that TMA and cp.async can read.
#pragma once

#include <utility>

#include "torchlass/arch/thread.h"
#include "torchlass/core/divisor.h"
#include "torchlass/launch/launch.h"
#include "torchlass/tile/unaligned_chunk.h"

namespace torchlass::pass {

struct AlignerParams {
  static constexpr int kThreads = 256, kInFlight = 2;

  TensorView<const uint16_t> from;
  tile::UnalignedChunk::Source source;
  TensorRef<uint16_t> to;
  int chunks;
  Divisor chunks_per_row, rows;
};

// Threads take the chunks of all rows in turn, so short rows keep them as busy as long ones. The
// padding up to a whole chunk becomes zeros.
template <class Params = AlignerParams>
__global__ void align_rows(const __grid_constant__ Params params) {
  tile::UnalignedChunk chunks[Params::kInFlight];
  uint16_t* to[Params::kInFlight];
  arch::wait_for_previous_kernel();
  arch::admit_next_kernel();
  TORCHLASS_UNROLL
  for (int i = 0; i < Params::kInFlight; ++i) {
    const int index = (blockIdx.x * Params::kInFlight + i) * Params::kThreads + threadIdx.x;
    const auto [flat_row, chunk] = params.chunks_per_row.divide(index);
    const auto [batch, row] = params.rows.divide(flat_row);
    const Coord at{row, chunk * Chunk::kElements};
    const int count = smaller(params.from.extent.col - at.col, int{Chunk::kElements});
    to[i] = index < params.chunks ? params.to.pointer(batch, at) : nullptr;
    chunks[i] = {params.source, params.from.ref.pointer(batch, at), to[i] ? count : 0};
  }
  TORCHLASS_UNROLL
  for (int i = 0; i < Params::kInFlight; ++i) {
    if (to[i]) *reinterpret_cast<Chunk*>(to[i]) = chunks[i].shifted(params.source.stride);
  }
}

inline void launch_aligner(const TensorView<const uint16_t>& from, const TensorRef<uint16_t>& to,
                           bool start_early, cudaStream_t stream) {
  using P = AlignerParams;
  const int per_row = ceil_div(from.extent.col, Chunk::kElements);
  const int64_t chunks = int64_t{from.batches} * from.extent.row * per_row;
  if (chunks > 1 << 30) {
    // Too many to number in one launch.
    const bool by_batch = from.batches > 1;
    const int count = by_batch ? from.batches : from.extent.row;
    for (const auto& [first, end] : {std::pair{0, count / 2}, {count / 2, count}}) {
      const int batch = by_batch * first;
      const Coord at{!by_batch * first, 0};
      TensorView<const uint16_t> half = from;
      half.ref.data = from.ref.pointer(batch, at);
      (by_batch ? half.batches : half.extent.row) = end - first;
      launch_aligner(half, {to.pointer(batch, at), to.stride}, start_early, stream);
    }
    return;
  }
  const int blocks = ceil_div<int>(chunks, P::kInFlight * P::kThreads);
  gemm::launch(align_rows<>,
               {from, tile::UnalignedChunk::Source(from), to, int(chunks), Divisor(per_row),
                Divisor(from.extent.row)},
               {.blocks = blocks, .threads = P::kThreads, .start_early = start_early}, stream);
}

}  // namespace torchlass::pass
