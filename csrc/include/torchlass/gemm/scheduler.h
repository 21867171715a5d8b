#pragma once

#include <climits>

#include "torchlass/core/status.h"
#include "torchlass/gemm/arguments.h"

namespace torchlass::gemm {

// One block's piece of work, in the kernel's orientation.
struct WorkTile {
  Coord origin;
  int batch, output_plane;
  int first_step, steps;
};

// Numbers the work of a GEMM. A unit is what one cluster does at a time. Consecutive units walk a
// band of the output, so that those in flight together cover a compact patch and share L2.
struct TileScheduler {
  Coord tile, cluster, clusters;
  int cluster_splits, batches, band, units;
  int steps_per_part, longer_parts;
  bool column_bands;

  // `tile` is in the kernel's orientation, which `swap` makes the transpose of the output's.
  TileScheduler(const Arguments& args, const Schedule& schedule, Coord tile, int tile_depth,
                bool swap)
      : tile(tile),
        cluster(schedule.cluster.transposed_if(swap)),
        cluster_splits(schedule.cluster_splits),
        batches(args.a.view.batches),
        band(schedule.band),
        column_bands(schedule.column_bands != swap) {
    const Coord extent = Coord{args.a.view.extent.row, args.b.view.extent.row}.transposed_if(swap);
    clusters = {ceil_div(extent.row, tile.row * cluster.row),
                ceil_div(extent.col, tile.col * cluster.col)};
    const int64_t count = int64_t{clusters.row} * clusters.col * batches * schedule.slices;
    require(count * cluster_size() < INT_MAX / 2, "a GEMM may have at most 2**30 tiles");
    units = count;
    band = smaller(band, clusters.transposed_if(column_bands).row);

    const int steps = ceil_div(args.depth(), tile_depth), parts = cluster_splits * schedule.slices;
    require(parts == 1 || parts <= steps, "each part of a split needs at least one K tile");
    steps_per_part = steps / parts;
    longer_parts = steps % parts;
  }

  TORCHLASS_HOST_DEVICE int blocks_per_split() const { return cluster.row * cluster.col; }
  TORCHLASS_HOST_DEVICE int cluster_size() const { return blocks_per_split() * cluster_splits; }

  // Ranks run along M first, then N, then K.
  TORCHLASS_HOST_DEVICE Coord place(unsigned rank) const {
    return {static_cast<int>(rank % cluster.row),
            static_cast<int>(rank / cluster.row % cluster.col)};
  }
  TORCHLASS_HOST_DEVICE int split(unsigned rank) const { return rank / blocks_per_split(); }

  // The ranks that need the same tile of A as `rank`, and the same tile of B.
  TORCHLASS_HOST_DEVICE uint16_t sharing_a(int rank) const {
    return mask(rank - place(rank).col * cluster.row, cluster.row, cluster.col);
  }
  TORCHLASS_HOST_DEVICE uint16_t sharing_b(int rank) const {
    return mask(rank - place(rank).row, 1, cluster.row);
  }

  // A cluster that hangs over an edge still gives all its blocks the same K loop.
  TORCHLASS_HOST_DEVICE WorkTile work(unsigned unit, Coord place, int split) const {
    const Coord grid = clusters.transposed_if(column_bands);
    const unsigned per_plane = grid.row * grid.col, per_band = band * grid.col;
    const unsigned plane = unit / per_plane, in_plane = unit % per_plane;
    const unsigned band_index = in_plane / per_band, in_band = in_plane % per_band;
    const int first_row = band_index * band;
    const unsigned height = smaller(band, grid.row - first_row);
    const int along = in_band / height, across = in_band % height;
    // Odd bands run backwards, to begin with the tiles that L2 still holds.
    const Coord at =
        Coord{first_row + across, band_index % 2 ? grid.col - 1 - along : along}.transposed_if(
            column_bands);

    const int part = plane / batches * cluster_splits + split;
    return {{(at.row * cluster.row + place.row) * tile.row,
             (at.col * cluster.col + place.col) * tile.col},
            static_cast<int>(plane % batches),
            static_cast<int>(plane),
            part * steps_per_part + smaller(part, longer_parts),
            steps_per_part + (part < longer_parts)};
  }

 private:
  static TORCHLASS_HOST_DEVICE uint16_t mask(int first, int stride, int count) {
    uint16_t bits = 0;
    TORCHLASS_NO_UNROLL
    for (int i = 0; i < count; ++i) bits |= 1 << (first + i * stride);
    return bits;
  }
};

}  // namespace torchlass::gemm
