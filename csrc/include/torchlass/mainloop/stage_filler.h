// Copy a tile's steps into stages, one after another. For each step a mainloop calls `begin`, and
// then `copy` for each part. It may go on past the last step, where nothing is copied.
#pragma once

#include "torchlass/mainloop/warp_grid.h"
#include "torchlass/tile/operand_stream.h"

namespace torchlass::mainloop {

// For a ring of `stages`, each filled by one group of copies. The instruction takes a constant, so
// each shorter ring adds a stricter wait.
template <int kMinStages, int kMaxStages>
TORCHLASS_DEVICE void wait_for_own_copies(int stages) {
  arch::cp_async_wait<kMaxStages - 2>();
  if constexpr (kMaxStages > kMinStages) {
    if (stages < kMaxStages) wait_for_own_copies<kMinStages, kMaxStages - 1>(stages);
  }
}

template <int kMinStages, int kMaxStages>
TORCHLASS_DEVICE void wait_for_oldest_stage(int stages) {
  wait_for_own_copies<kMinStages, kMaxStages>(stages);
  __syncthreads();
}

// One stream for each tile of a stage.
template <class Grid, class A, class B>
struct Streams {
  A a;
  B b, second_b;

  TORCHLASS_DEVICE void for_each(char* stage, auto body) {
    body(a, stage), body(b, stage + Grid::offset_of_b(0));
    if constexpr (Grid::kTilesB > 1) body(second_b, stage + Grid::offset_of_b(1));
  }

  struct Params {
    Array<typename A::Params, Grid::kSegmentsK> a;
    Array<typename B::Params, Grid::kSegmentsK * Grid::kTilesB> b;
    Array<int, Grid::kSegmentsK> depths;
    gemm::SegmentSteps<Grid::kSegmentsK> segments;
    // Whether an MN-major operand's rows end inside a chunk.
    bool has_short_chunks;

    Params() = default;
    explicit Params(const gemm::Arguments& args)
        : segments(args, Grid::Tile::kK),
          has_short_chunks(ends_short(args.a) || ends_short(args.b)) {
      for (int i = 0; i < a.kSize; ++i)
        a[i] = A::lower(args.operand(false, i).view, args.a.picks), depths[i] = args.depth(i);
      for (int i = 0; i < b.kSize; ++i) b[i] = B::lower(args.operand(true, i).view, nullptr);
    }

    static bool ends_short(const gemm::Operand& operand) {
      return operand.major == Major::kMN && operand.view.extent.row % Chunk::kElements != 0;
    }

    // At the work's step that begins at `k` of this segment.
    TORCHLASS_DEVICE Streams open(int segment, const scheduler::WorkTile& work, int k) const {
      const int first_b = segment * Grid::kTilesB;
      return {{a[segment], work.batch, work.origin.row, k},
              {b[first_b], work.batch, work.origin.col, k},
              {b[first_b + Grid::kTilesB - 1], work.batch, work.origin.col, k}};
    }
  };
};

// For aligned operands. It looks at K's edge once for each run of whole steps, and goes from one
// segment of K to the next with no gap.
template <class Grid, class A, class B>
class AlignedFiller {
  static constexpr int kDepth = Grid::Tile::kK;

 public:
  using Params = typename Streams<Grid, A, B>::Params;

  TORCHLASS_DEVICE AlignedFiller(const Params& params, const scheduler::WorkTile& work)
      : params_(params), work_(work), streams_(params.open(0, work, 0)), next_(work.first_step) {}

  TORCHLASS_DEVICE void begin(char* stage) {
    if (left_in_run_-- == 0) start_run(stage);
  }

  TORCHLASS_DEVICE void copy(char* stage, int part, int parts) {
    streams_.for_each(stage, [&](auto& stream, char* tile) { stream.copy(tile, part, parts); });
  }

 private:
  // A step that crosses the edge is a run by itself, and is copied here.
  TORCHLASS_DEVICE void start_run(char* stage) {
    const int steps = work_.first_step + work_.steps - next_;
    if (steps > 0) {
      const auto [segment, step] = params_.segments.locate(next_);
      // A scheduler may shift the steps to begin before K does. Here they end short instead.
      const int k = step * kDepth;
      const int depth = smaller(params_.depths[segment] - k, steps * kDepth + work_.shift);
      streams_ = params_.open(segment, work_, k);
      // Whole steps read whole chunks, which in an operand's last row would pass its end.
      const int whole_steps = (depth - params_.has_short_chunks) / kDepth;
      left_in_run_ = larger(whole_steps - 1, 0);
      next_ += left_in_run_ + 1;
      if (whole_steps > 0) return;
      streams_.for_each(stage, [&](auto& stream, char* tile) { stream.copy_edge(tile, depth); });
    }
    streams_.for_each(stage, [](auto& stream, char*) { stream.stop(); });
  }

  const Params& params_;
  scheduler::WorkTile work_;
  Streams<Grid, A, B> streams_;
  // The first step after this run, and how many of the run's steps follow the present one.
  int next_, left_in_run_ = 0;
};

// For any strides, and one segment of K. A step has one part.
template <class Grid, class A, class B>
class UnalignedFiller {
  static_assert(Grid::kSegmentsK == 1);

 public:
  using Params = typename Streams<Grid, A, B>::Params;

  TORCHLASS_DEVICE UnalignedFiller(const Params& params, const scheduler::WorkTile& work)
      : streams_(params.open(0, work, work.first_step * Grid::Tile::kK)), left_(work.steps) {}

  TORCHLASS_DEVICE void begin(char*) const {}

  // Every tile is requested before any is handed over, so that their latencies overlap.
  TORCHLASS_DEVICE void copy(char* stage, int, int) {
    if (left_-- <= 0) return;
    streams_.for_each(stage, [](auto& stream, char* tile) { stream.request(tile); });
    streams_.for_each(stage, [](auto& stream, char* tile) { stream.hand_over(tile); });
  }

 private:
  Streams<Grid, A, B> streams_;
  int left_;
};

}  // namespace torchlass::mainloop
