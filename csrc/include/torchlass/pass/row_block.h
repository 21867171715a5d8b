// How a block that holds a whole row divides it among its threads, and which rows it takes.
#pragma once

#include "torchlass/pass/block_sum.h"

namespace torchlass::pass {

inline constexpr int kRowPacks = kMaxRowWidth / (kMaxBlockThreads * kPackWidth);
static_assert(kMaxFusedWidth == kMaxBlockThreads * kPackWidth);

inline int row_threads(int width, int packs) {
  return round_up(ceil_div(width, packs * kPackWidth), kWarpSize);
}

// Where a pack starts.
struct Place {
  int64_t row;
  int col, width;
  bool is_inside;

  TORCHLASS_DEVICE int64_t in(const Rows& rows) const { return rows.offset(row) + col; }
  // In a tensor that has a row for each sample, or for each block.
  TORCHLASS_DEVICE int64_t in(const Rows& rows, int index) const {
    return rows.offset(index) + col;
  }
};

// Calls `body(index, place)` for each of a thread's packs.
template <int kPacks>
TORCHLASS_DEVICE void for_each_pack(int64_t row, int width, auto body) {
  TORCHLASS_UNROLL
  for (int pack = 0; pack < kPacks; ++pack) {
    const int col = (pack * blockDim.x + threadIdx.x) * kPackWidth;
    body(pack, Place{row, col, width, col < width});
  }
}

// Each sample has as many of the launch's blocks, which take its rows in turn.
struct Turns {
  int sample_rows, sample_blocks;

  TORCHLASS_DEVICE int sample() const { return blockIdx.x / sample_blocks; }
  TORCHLASS_DEVICE uint32_t first(int sample) const {
    return sample * (sample_rows - sample_blocks) + blockIdx.x;
  }
  TORCHLASS_DEVICE uint32_t end(int sample) const { return (sample + 1) * sample_rows; }
};

// This block's share in a vector's gradient.
template <int kPacks>
TORCHLASS_DEVICE void write_share(const Rows& partials, int width, const Floats (&sums)[kPacks]) {
  for_each_pack<kPacks>(blockIdx.x, width, [&](int pack, const Place& place) {
    if (partials && place.is_inside) AnyPack::write(partials, place.in(partials), sums[pack]);
  });
}

}  // namespace torchlass::pass
