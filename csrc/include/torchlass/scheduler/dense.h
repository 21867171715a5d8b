#pragma once

#include <climits>

#include "torchlass/core/divisor.h"
#include "torchlass/core/status.h"
#include "torchlass/launch/arguments.h"

namespace torchlass::scheduler {

// A block's place in its cluster. Ranks run along M first, then N, then K.
struct alignas(8) Seat {
  uint8_t row, col, split;
  // Bit masks of the ranks that need the same tile of A, and of B.
  uint16_t sharing_a, sharing_b;
};

// One block's piece of work, in the kernel's orientation.
struct WorkTile {
  Coord origin;
  int batch, output_plane;
  int first_step, steps;
  // Added to every step's place along K.
  int shift = 0;
};

// Which part of a tile's K a block has. Only a scheduler that cuts some tiles says of how many.
struct Share {
  int part, parts = 1;
};

// The steps along K that one plane of the output sums.
struct Slice {
  int batch, first_step, end_step;
};

// Numbers the work of a GEMM. A unit is what one cluster does at a time. Consecutive units walk a
// band of the output, so that those in flight together cover a compact patch and share L2.
class Dense {
 public:
  static constexpr int kMaxClusterSize = 8, kSegments = 1;
  // Whether it reads what the previous kernel may have written.
  static constexpr bool kReadsMemory = false;
  // Whether the producer of a wide tile needs more than its usual registers, or else would spill.
  static constexpr bool kWantsRegisters = false;
  // Whether some tiles may come in pieces, which blocks add up in a workspace.
  static constexpr bool kCutsTiles = false;
  // What a producer keeps from one unit to the next, which come in rising order.
  struct Progress {};

  int units, cluster_splits;
  Coord cluster;
  Array<Seat, kMaxClusterSize> seats{};

  // `tile` is in the kernel's orientation, which `swap` makes the transpose of the output's.
  Dense(const gemm::Arguments& args, const gemm::Schedule& schedule, Coord tile, int tile_depth,
        bool swap)
      : Dense({args.a.view.extent.row, args.b.view.extent.row}, args.a.view.batches,
              args.steps(tile_depth), schedule, tile, swap) {
    require(!args.beside, "this kernel has no segments side by side");
  }

  [[gnu::noinline]] Dense(Coord output, int batches, int steps, const gemm::Schedule& schedule,
                          Coord tile, bool swap)
      : cluster_splits(schedule.cluster_splits),
        cluster(schedule.cluster.transposed_if(swap)),
        tile_(tile),
        column_bands_(schedule.column_bands != swap) {
    const Coord extent = output.transposed_if(swap);
    const Coord grid = Coord{ceil_div(extent.row, tile.row * cluster.row),
                             ceil_div(extent.col, tile.col * cluster.col)}
                           .transposed_if(column_bands_);
    const int64_t count = int64_t{grid.row} * grid.col * batches * schedule.slices;
    require(cluster_size() <= kMaxClusterSize, "a cluster may have at most 8 blocks");
    require(count * cluster_size() < INT_MAX / 2, "a GEMM may have at most 2**30 tiles");
    units = count;

    band_ = smaller(schedule.band, grid.row);
    band_length_ = grid.col;
    whole_bands_ = grid.row / band_;
    per_plane_ = Divisor(grid.row * grid.col);
    per_band_ = Divisor(band_ * grid.col);
    whole_height_ = Divisor(band_);
    last_height_ = Divisor(larger(grid.row % band_, 1));
    batches_ = Divisor(batches);

    const int parts = cluster_splits * schedule.slices;
    require(parts == 1 || parts <= steps, "each part of a split needs at least one K tile");
    steps_per_part_ = steps / parts;
    longer_parts_ = steps % parts;

    for (int rank = 0; rank < cluster_size(); ++rank) {
      Seat& seat = seats[rank];
      seat.row = rank % cluster.row;
      seat.col = rank / cluster.row % cluster.col;
      seat.split = rank / blocks_per_split();
      for (int col = 0; col < cluster.col; ++col)
        seat.sharing_a |= 1 << (rank + (col - seat.col) * cluster.row);
      for (int row = 0; row < cluster.row; ++row) seat.sharing_b |= 1 << (rank + row - seat.row);
    }
  }

  TORCHLASS_HOST_DEVICE int blocks_per_split() const { return cluster.row * cluster.col; }
  TORCHLASS_HOST_DEVICE int cluster_size() const { return blocks_per_split() * cluster_splits; }

  // Whether the launch has nothing to do. Every thread gets the same answer.
  static TORCHLASS_HOST_DEVICE bool is_skipped() { return false; }

  // The operands as the loaders are to see them.
  static const gemm::Arguments& for_loaders(const gemm::Arguments& args) { return args; }

  // The number of units, for a launch that draws them from a counter.
  TORCHLASS_HOST_DEVICE int count_units() const { return units; }

  // Whether the unit exists.
  TORCHLASS_HOST_DEVICE bool reach(int unit, Progress&) const { return unit < units; }

  // Moves on to a further tile of the unit's, if it has one.
  static TORCHLASS_HOST_DEVICE bool continues(int&) { return false; }

  TORCHLASS_HOST_DEVICE Share share_of(int plane, int split) const {
    return {plane * cluster_splits + split};
  }

  // What a tile's output plane stands for.
  static TORCHLASS_HOST_DEVICE int segment_of(int) { return 0; }
  static TORCHLASS_HOST_DEVICE int batch_of(int plane) { return plane; }

  TORCHLASS_HOST_DEVICE int first_step_of(int part) const {
    return part * steps_per_part_ + smaller(part, longer_parts_);
  }

  TORCHLASS_HOST_DEVICE Slice slice_of(int plane) const {
    const auto [slice, batch] = batches_.divide(plane);
    return {batch, first_step_of(slice * cluster_splits),
            first_step_of((slice + 1) * cluster_splits)};
  }

  // A cluster that hangs over an edge still gives all its blocks the same K loop.
  TORCHLASS_HOST_DEVICE WorkTile work(int unit, Seat seat, Progress = {}) const {
    const auto [plane, in_plane] = per_plane_.divide(unit);
    const auto [band, in_band] = per_band_.divide(in_plane);
    const auto [along, across] =
        band < whole_bands_ ? whole_height_.divide(in_band) : last_height_.divide(in_band);
    // Odd bands run backwards, to begin with the tiles that L2 still holds.
    const Coord at =
        Coord{band * band_ + across, band & 1 ? band_length_ - 1 - along : along}.transposed_if(
            column_bands_);

    const auto [slice, batch] = batches_.divide(plane);
    const int part = slice * cluster_splits + seat.split;
    return {{(at.row * cluster.row + seat.row) * tile_.row,
             (at.col * cluster.col + seat.col) * tile_.col},
            batch,
            plane,
            first_step_of(part),
            steps_per_part_ + (part < longer_parts_)};
  }

 private:
  Coord tile_;
  bool column_bands_;
  int band_, band_length_, whole_bands_, steps_per_part_, longer_parts_;
  Divisor per_plane_, per_band_, whole_height_, last_height_, batches_;
};

}  // namespace torchlass::scheduler
