// Schedulers for a GEMM of which only the first tokens are wanted. An earlier kernel has counted
// those, so the host can queue the launch without learning their number. With no count, all are.
#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/scheduler/dense.h"

namespace torchlass::scheduler {

// Tokens are A's rows. Whole tiles are written, and the rows past those stay as they are.
class LeadingRows : public Dense {
 public:
  LeadingRows(const gemm::Arguments& args, const gemm::Schedule& schedule, Coord tile,
              int tile_depth, bool swap)
      : Dense({1, 1}, 1, args.steps(tile_depth), schedule, tile, swap),
        count_(args.leading_rows),
        rows_(args.a.view.extent.row),
        slices_(schedule.slices),
        unit_{tile.row * cluster.row, tile.col * cluster.col},
        unit_cols_(ceil_div(args.b.view.extent.row, unit_.col)),
        band_(larger(kBandRows / unit_.row, 1)) {
    require(args.a.view.batches == 1 && cluster_splits == 1 && !swap,
            "this kernel has no batches, and cannot split K in a cluster");
    // An upper bound, which only sizes the grid.
    units = Dense(args, schedule, tile, tile_depth, swap).units;
  }

  TORCHLASS_DEVICE bool is_skipped() const {
    if (!count_) return false;
    arch::wait_for_previous_kernel();
    return *count_ <= 0;
  }

  TORCHLASS_DEVICE int count_units() const { return unit_rows() * unit_cols_ * slices_; }
  TORCHLASS_DEVICE bool reach(int unit, Progress&) const { return unit < count_units(); }

  TORCHLASS_DEVICE WorkTile work(int unit, Seat seat, Progress = {}) const {
    const unsigned rows = unit_rows(), in_slice = unit % (rows * unit_cols_);
    const unsigned band = in_slice / (band_ * unit_cols_),
                   in_band = in_slice % (band_ * unit_cols_);
    const unsigned height = smaller<unsigned>(band_, rows - band * band_);
    WorkTile tile = Dense::work(unit / (rows * unit_cols_), seat);
    tile.origin.row += (band * band_ + in_band % height) * unit_.row;
    tile.origin.col += in_band / height * unit_.col;
    return tile;
  }

 private:
  static constexpr int kBandRows = 2048;

  TORCHLASS_DEVICE unsigned unit_rows() const {
    return (unsigned(count_ ? smaller<int>(*count_, rows_) : rows_) + unit_.row - 1) / unit_.row;
  }

  const volatile int* count_;
  int rows_, slices_;
  Coord unit_;
  int unit_cols_, band_;
};

// The same for a kernel that cannot slice K. The constant frees a register that it would spill.
struct UnslicedLeadingRows : LeadingRows {
  using LeadingRows::LeadingRows;
  static TORCHLASS_HOST_DEVICE int batch_of(int) { return 0; }
};

// Tokens lie along K. It takes whole steps, and at least one.
class LeadingDepth : public Dense {
 public:
  static constexpr bool kReadsMemory = true;

  LeadingDepth(const gemm::Arguments& args, const gemm::Schedule& schedule, Coord tile,
               int tile_depth, bool swap)
      : Dense(args, schedule, tile, tile_depth, swap),
        count_(args.leading_depth),
        per_step_(tile_depth) {
    require(schedule.slices * cluster_splits == 1, "this kernel cannot split K");
  }

  TORCHLASS_DEVICE WorkTile work(int unit, Seat seat, Progress = {}) const {
    WorkTile tile = Dense::work(unit, seat);
    if (count_)
      tile.steps = smaller(tile.steps, per_step_.divide(larger<int>(*count_, 1) - 1).quotient + 1);
    return tile;
  }

 private:
  const volatile int* count_;
  Divisor per_step_;
};

}  // namespace torchlass::scheduler
