#pragma once

#include "torchlass/scheduler/dense.h"

namespace torchlass::scheduler {

// Numbers the work of up to `kMaxSegments` GEMMs that lie side by side: along N, such as Q, K and
// V, or along M, such as their weights' gradients. Each is padded to whole clusters, so that no
// cluster spans two. A tile's plane is its segment.
template <int kMaxSegments, bool kAlongM = false>
class SideBySide : public Dense {
 public:
  static constexpr int kSegments = kMaxSegments;
  static constexpr bool kWantsRegisters = kAlongM;

  SideBySide(const gemm::Arguments& args, const gemm::Schedule& schedule, Coord tile,
             int tile_depth, bool swap)
      : SideBySide(starts_of(args, schedule, tile, swap), args, schedule, tile, tile_depth, swap) {
    require(schedule.slices == 1, "segments side by side cannot split K through a workspace");
  }

  static TORCHLASS_HOST_DEVICE int segment_of(int plane) { return plane; }
  static TORCHLASS_HOST_DEVICE int batch_of(int) { return 0; }

  TORCHLASS_HOST_DEVICE WorkTile work(int unit, Seat seat, Progress = {}) const {
    WorkTile tile = Dense::work(unit, seat);
    Coord origin = tile.origin.transposed_if(along_rows_);
    int start = 0;
    TORCHLASS_UNROLL
    for (int i = 1; i < kSegments; ++i) {
      if (origin.col >= starts_[i]) tile.output_plane = i, start = starts_[i];
    }
    tile.origin = Coord{origin.row, origin.col - start}.transposed_if(along_rows_);
    return tile;
  }

 protected:
  // Each segment's first column, and then the total.
  using Starts = Array<int, kSegments + 1>;

  // What all segments share, and then a segment's own length.
  static Coord extent_of(const gemm::Arguments& args) {
    return Coord{args.a.view.extent.row, args.b.view.extent.row}.transposed_if(kAlongM);
  }

  static Starts starts_of(const gemm::Arguments& first, const gemm::Schedule& schedule, Coord tile,
                          bool swap) {
    const int multiple =
        tile.transposed_if(swap != kAlongM).col * schedule.cluster.transposed_if(kAlongM).col;
    Starts starts{};
    const gemm::Arguments* args = &first;
    for (int i = 0; i < kSegments; ++i, args = args ? args->beside : nullptr) {
      const int64_t end =
          starts[i] + (args ? round_up<int64_t>(extent_of(*args).col, multiple) : 0);
      require(end <= INT_MAX - 4096, "segments may have fewer than 2**31 columns in all");
      require(!args || (extent_of(*args).row == extent_of(first).row &&
                        args->steps(1) == first.steps(1) && args->depth() == first.depth() &&
                        args->a.view.batches == 1),
              "segments side by side need the same height and depth, and no batches");
      starts[i + 1] = end;
    }
    require(!args, "this kernel has fewer segments side by side");
    return starts;
  }

  SideBySide(Starts starts, const gemm::Arguments& args, const gemm::Schedule& schedule, Coord tile,
             int tile_depth, bool swap)
      : Dense(Coord{extent_of(args).row, starts[kSegments]}.transposed_if(kAlongM), 1,
              args.steps(tile_depth), schedule, tile, swap),
        starts_(starts),
        along_rows_(swap != kAlongM) {}

 private:
  Starts starts_;
  // Whether the segments lie along the accumulators' rows, which a swap makes the output's columns.
  bool along_rows_;
};

}  // namespace torchlass::scheduler
