// Schedulers for groups whose sizes only the device knows. Whatever `group_ends` holds, no tile
// leaves the tensors: a group that would end before it starts is empty, and none passes the edge.
#pragma once

#include "torchlass/arch/math.h"
#include "torchlass/arch/memory.h"
#include "torchlass/epilogue/group_window.h"
#include "torchlass/scheduler/dense.h"

namespace torchlass::scheduler {

inline void require_groups(const gemm::Arguments& args, const gemm::Schedule& schedule) {
  require(args.group_ends && args.groups > 0 && args.groups <= epilogue::GroupPlane::kMaxGroups,
          "a grouped kernel needs the ends of 1 to 2**19 groups");
  require(schedule.slices == 1 && schedule.cluster_splits == 1, "a grouped kernel cannot split K");
}

// Each group of A's rows meets its own batch of B. A producer walks the groups as its units rise.
// Loads may run on into the next group, and the epilogue's window drops those rows.
class RaggedRows : public Dense {
 public:
  static constexpr bool kReadsMemory = true;

  // The last group that was read, with its rows and its units.
  struct Progress {
    int group = -1, start = 0, end = 0, first_unit = 0, end_unit = 0;
  };

  RaggedRows(const gemm::Arguments& args, const gemm::Schedule& schedule, Coord tile,
             int tile_depth, bool swap)
      : Dense({1, args.b.view.extent.row}, 1, args.steps(tile_depth), schedule, tile, swap),
        ends_(args.group_ends),
        groups_(args.groups),
        rows_(args.a.view.extent.row),
        steps_(args.steps(tile_depth)),
        unit_cols_(units),
        swap_(swap),
        tile_(tile.transposed_if(swap)),
        unit_{tile_.row * schedule.cluster.row, tile_.col * schedule.cluster.col},
        band_(larger(kBandRows / unit_.row, 1)),
        per_unit_(unit_.row),
        per_band_(band_ * unit_cols_) {
    require_groups(args, schedule);
    require(!schedule.tile_counter, "the number of tiles is not known, so they cannot be counted");
    require(tile_.row <= epilogue::GroupWindow<false>::kRows, "a tile must fit in the window");
    // An upper bound, which only sizes the grid.
    const int64_t most = int64_t{rows_ / unit_.row + smaller(groups_, rows_)} * unit_cols_;
    require(most < INT_MAX / 2 && band_ * unit_cols_ < 1 << 20,
            "a GEMM may have at most 2**30 tiles");
    units = most;
  }

  static gemm::Arguments for_loaders(gemm::Arguments args) {
    require(args.a.major == Major::kK, "rows in groups must be contiguous");
    args.a.has_any_origin = true;
    args.a.view.extent.row += args.a.spare_rows;
    return args;
  }

  TORCHLASS_DEVICE bool reach(int unit, Progress& now) const {
    // At decode the walk is most of a block's start, so it must not miss once for every few groups.
    TORCHLASS_NO_UNROLL
    for (int group = 0; now.group < 0 && group < smaller(groups_, kPrefetchedGroups);
         group += kStride)
      arch::prefetch_l1(ends_ + group);
    if (unit < now.end_unit) return true;
    // A stride's loads need not wait for each other.
    while (now.group + kStride < groups_) {
      arch::prefetch_l1(ends_ + smaller(now.group + kPrefetchedGroups, groups_ - 1));
      if (are_empty(now)) {
        now.group += kStride;
        continue;
      }
      Progress ahead = now;
      TORCHLASS_UNROLL
      for (int i = 0; i < kStride; ++i) read_group(ahead);
      if (unit < ahead.end_unit) break;
      now = ahead;
    }
    TORCHLASS_NO_UNROLL
    while (unit >= now.end_unit) {
      if (now.group + 1 == groups_) return false;
      read_group(now);
    }
    return true;
  }

  // Rows come first, so that the tiles that share a part of the weight run together.
  TORCHLASS_HOST_DEVICE WorkTile work(int unit, Seat seat, const Progress& now) const {
    const auto [band, in_band] = per_band_.divide(unit - now.first_unit);
    const int height = smaller(band_, unit_rows(now) - band * band_);
    const int along = (in_band + 0.5f) * arch::reciprocal(height);
    const Coord own = Coord{seat.row, seat.col}.transposed_if(swap_);
    const Coord origin{
        now.start + (band * band_ + in_band - along * height) * unit_.row + own.row * tile_.row,
        along * unit_.col + own.col * tile_.col};
    const int plane = epilogue::GroupPlane::of(now.group, smaller(now.end, origin.row + tile_.row));
    return {origin.transposed_if(swap_), now.group, plane, 0, steps_};
  }

 private:
  static constexpr int kBandRows = 2048, kPrefetchedGroups = 512, kStride = 8;

  // Whether the next `kStride` groups have no rows. At decode most experts have none.
  TORCHLASS_DEVICE bool are_empty(const Progress& now) const {
    int end = 0;
    TORCHLASS_UNROLL
    for (int i = 1; i <= kStride; ++i) end = larger(end, ends_[now.group + i]);
    return end <= now.end;
  }

  TORCHLASS_DEVICE void read_group(Progress& now) const {
    now.start = now.end;
    now.end = larger(smaller(ends_[++now.group], rows_), now.start);
    now.first_unit = now.end_unit;
    now.end_unit += unit_rows(now) * unit_cols_;
  }

  TORCHLASS_HOST_DEVICE int unit_rows(const Progress& now) const {
    return per_unit_.divide(now.end - now.start + unit_.row - 1).quotient;
  }

  const int* ends_;
  int groups_, rows_, steps_, unit_cols_;
  bool swap_;
  // In the output's orientation.
  Coord tile_, unit_;
  int band_;
  Divisor per_unit_, per_band_;
};

// Each group of K gives its own batch of the output, as a weight's gradient needs.
//
// The loaders see a batch that starts at every place along K. A group's steps end where it does, so
// its first starts at a negative place in its batch, where TMA reads zeros. An empty group has one
// step of nothing else.
class RaggedDepth : public Dense {
 public:
  static constexpr bool kReadsMemory = true;

  RaggedDepth(const gemm::Arguments& args, const gemm::Schedule& schedule, Coord tile,
              int tile_depth, bool swap)
      : Dense({args.a.view.extent.row, args.b.view.extent.row}, args.groups, 1, schedule, tile,
              swap),
        ends_(args.group_ends),
        depth_(args.depth()),
        tile_depth_(tile_depth),
        per_step_(tile_depth) {
    require_groups(args, schedule);
  }

  static gemm::Arguments for_loaders(gemm::Arguments args) {
    for (gemm::Operand* operand : {&args.a, &args.b}) {
      require(operand->major == Major::kMN, "K in groups must not be the contiguous dimension");
      operand->view.ref.stride.batch = operand->view.ref.stride.col;
      operand->view.batches = operand->view.extent.col + 1;
    }
    return args;
  }

  TORCHLASS_HOST_DEVICE WorkTile work(int unit, Seat seat, Progress = {}) const {
    WorkTile tile = Dense::work(unit, seat);
    const int start = tile.batch > 0 ? larger(smaller(ends_[tile.batch - 1], depth_), 0) : 0;
    const int size = larger(smaller(ends_[tile.batch], depth_), start) - start;
    tile.batch = start;
    tile.steps = larger(per_step_.divide(size + tile_depth_ - 1).quotient, 1);
    tile.shift = size - tile.steps * tile_depth_;
    return tile;
  }

 private:
  const int* ends_;
  int depth_, tile_depth_;
  Divisor per_step_;
};

}  // namespace torchlass::scheduler
