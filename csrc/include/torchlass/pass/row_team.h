// The threads that hold a row between them, and which rows they take. Such a team is a block, or
// for a narrow row some lanes of a warp.
#pragma once

#include <bit>

#include "torchlass/pass/block_sum.h"

namespace torchlass::pass {

inline constexpr int kRowPacks = kMaxRowWidth / (kMaxBlockThreads * kPackWidth);
static_assert(kMaxFusedWidth == kMaxBlockThreads * kPackWidth);

// The teams of a launch.
struct Teams {
  static constexpr int kNarrowBlockThreads = 128;
  int size, per_block = 1, count;
  // They split a thread's index into its rank in a team, and that team's place in the block.
  unsigned rank_mask = ~0u, place_shift = 31;

  // Each thread has `packs` of a row.
  Teams(int width, int packs, int count) : count(count) {
    const unsigned needed = ceil_div(width, packs * kPackWidth);
    size = needed > kWarpSize ? round_up<int>(needed, kWarpSize) : std::bit_ceil(needed);
    if (size > kWarpSize) return;
    per_block = kNarrowBlockThreads / size;
    rank_mask = size - 1, place_shift = std::popcount(rank_mask);
  }

  int threads() const { return size * per_block; }
  int blocks() const { return ceil_div<int64_t>(count, per_block); }

  // The calling thread's. The last block may have spare teams, whose index is `count` or more.
  TORCHLASS_DEVICE unsigned rank() const { return threadIdx.x & rank_mask; }
  TORCHLASS_DEVICE unsigned index() const {
    return blockIdx.x * per_block + (threadIdx.x >> place_shift);
  }
};

// Every thread of a team calls it, and gets the totals.
template <int kCount>
class TeamSum {
 public:
  TORCHLASS_DEVICE Array<float, kCount> operator()(const Teams& teams,
                                                   Array<float, kCount> values) {
    if (teams.size > kWarpSize) return block_sum_(values);
    const unsigned first_lane = threadIdx.x % kWarpSize - teams.rank();
    return warp_sum(values, teams.size, ~0u >> (kWarpSize - teams.size) << first_lane);
  }

 private:
  BlockSum<kCount> block_sum_;
};

// Where a pack starts.
struct Place {
  int64_t row;
  int col, width;
  bool is_inside;

  TORCHLASS_DEVICE int64_t in(const Rows& rows) const { return rows.offset(row) + col; }
  // In a tensor that has a row for each sample, or for each team.
  TORCHLASS_DEVICE int64_t in(const Rows& rows, int index) const {
    return rows.offset(index) + col;
  }
};

// Calls `body(index, place)` for each of a thread's packs.
template <int kPacks>
TORCHLASS_DEVICE void for_each_pack(const Teams& teams, int64_t row, int width, auto body) {
  TORCHLASS_UNROLL
  for (int pack = 0; pack < kPacks; ++pack) {
    const int col = (pack * teams.size + teams.rank()) * kPackWidth;
    body(pack, Place{row, col, width, col < width});
  }
}

// Teams that take several rows each. Every sample has `sample_teams`, which take its rows in turn.
struct Turns : Teams {
  int sample_rows, sample_teams;

  TORCHLASS_DEVICE int sample() const { return index() / sample_teams; }
  TORCHLASS_DEVICE uint32_t first(int sample) const {
    return sample * (sample_rows - sample_teams) + index();
  }
  TORCHLASS_DEVICE uint32_t end(int sample) const { return (sample + 1) * sample_rows; }
};

// Writes this team's partial sums of a vector's gradient to its own row.
template <int kPacks>
TORCHLASS_DEVICE void write_share(const Teams& teams, const Rows& partials, int width,
                                  const Floats (&sums)[kPacks]) {
  for_each_pack<kPacks>(teams, teams.index(), width, [&](int pack, const Place& place) {
    if (partials && place.is_inside) AnyPack::write(partials, place.in(partials), sums[pack]);
  });
}

}  // namespace torchlass::pass
