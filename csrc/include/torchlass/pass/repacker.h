// Copies a float32 operand with any strides to aligned K-major rows, whole or in pieces.
#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/core/chunk.h"
#include "torchlass/core/pieces.h"
#include "torchlass/launch/arguments.h"
#include "torchlass/launch/launch.h"

namespace torchlass::pass {

struct RepackerParams {
  static constexpr int kWarps = 8, kWarpRows = 8, kLaneDepth = 8;
  static_assert(kWarpSize / kWarpRows * kLaneDepth == gemm::kFloatDepth);

  TensorView<const float> from;
  TensorRef<char> to;
  // A block's warps lie side by side along whichever dimension is contiguous.
  bool warps_along_k;
  unsigned row_blocks, depth_blocks;
};

// Writes eight of K. Pieces have the order in which warp::split_block leaves the other operand.
template <bool kInPieces>
TORCHLASS_HOST_DEVICE void store_repacked(char* row, int k, const float (&values)[8]) {
  if constexpr (kInPieces) {
    Array<Chunk, kPieces> chunks;
    TORCHLASS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto pairs = split_pair(values[i] * kPieceScale, values[i + 4] * kPieceScale);
      TORCHLASS_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) chunks[piece].words[i] = pairs[piece];
    }
    const int64_t first =
        int64_t{k / gemm::kFloatDepth} * kPieces * gemm::kFloatDepth + k % gemm::kFloatDepth;
    TORCHLASS_UNROLL
    for (int piece = 0; piece < kPieces; ++piece)
      reinterpret_cast<Chunk*>(row)[(first + piece * gemm::kFloatDepth) / Chunk::kElements] =
          chunks[piece];
  } else {
    float4* quads = reinterpret_cast<float4*>(row) + k / 4;
    quads[0] = {values[0], values[1], values[2], values[3]};
    quads[1] = {values[4], values[5], values[6], values[7]};
  }
}

// A warp's 8 rows by 32 of K are whole sectors in either major, so no transposing buffer is needed.
template <bool kInPieces>
__global__ void repack_floats(const __grid_constant__ RepackerParams params) {
  using P = RepackerParams;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const unsigned row_block = blockIdx.x / params.depth_blocks;
  Coord at{int(row_block % params.row_blocks), int(blockIdx.x % params.depth_blocks)};
  at = params.warps_along_k ? Coord{at.row, at.col * P::kWarps + warp}
                            : Coord{at.row * P::kWarps + warp, at.col};
  const int batch = row_block / params.row_blocks, depth = params.from.extent.col;
  const int row = at.row * P::kWarpRows + lane / 4, k = at.col * gemm::kFloatDepth + lane % 4 * 8;
  arch::wait_for_previous_kernel();
  arch::admit_next_kernel();
  if (row >= params.from.extent.row || at.col * gemm::kFloatDepth >= depth) return;

  float values[P::kLaneDepth];
  TORCHLASS_UNROLL
  for (int i = 0; i < P::kLaneDepth; ++i)
    values[i] = k + i < depth ? params.from.at(batch, {row, k + i}) : 0;
  store_repacked<kInPieces>(params.to.pointer(batch, {row, 0}), k, values);
}

// `to` has its strides in bytes, and rows that are padded to gemm::kFloatDepth.
inline void launch_repacker(const TensorView<const float>& from, const TensorRef<char>& to,
                            bool in_pieces, cudaStream_t stream) {
  using P = RepackerParams;
  const bool along_k = from.ref.stride.col <= from.ref.stride.row;
  const unsigned row_blocks = ceil_div(from.extent.row, P::kWarpRows * (along_k ? 1 : P::kWarps));
  const unsigned depth_blocks =
      ceil_div(from.extent.col, gemm::kFloatDepth * (along_k ? P::kWarps : 1));
  const int64_t blocks = int64_t{from.batches} * row_blocks * depth_blocks;
  require(blocks <= INT32_MAX, "a float32 operand may have at most 2**31 blocks of 8 rows");
  gemm::launch(in_pieces ? repack_floats<true> : repack_floats<false>,
               {from, to, along_k, row_blocks, depth_blocks},
               {.blocks = int(blocks), .threads = P::kWarps * kWarpSize, .start_early = true},
               stream);
}

}  // namespace torchlass::pass
