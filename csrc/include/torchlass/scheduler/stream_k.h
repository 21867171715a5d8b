#pragma once

#include "torchlass/scheduler/dense.h"

namespace torchlass::scheduler {

// Dense, but the tiles of a last wave that is not full are cut along K, into pieces that keep every
// cluster about equally busy.
//
// Each such tile has the same number of main pieces, one to a cluster. The clusters that are left
// over are helpers, and each takes the tails of several tiles in turn. All tiles are cut at the
// same steps, so that those in flight still share their operands in L2.
//
//   tile 0   [ cluster 0 ][ cluster 3 ][6]
//   tile 1   [ cluster 1 ][ cluster 4 ][6]
//   tile 2   [ cluster 2 ][ cluster 5 ][6]
//
// A piece's output plane is the complement of its number.
class StreamK : public Dense {
 public:
  static constexpr bool kCutsTiles = true;
  // What handing a piece's sums over costs a helper, in steps.
  static constexpr int kHandOverSteps = 7;

  // Of each tile that is cut, with its tail.
  int parts = 1;

  StreamK(const gemm::Arguments& args, const gemm::Schedule& schedule, Coord tile, int tile_depth,
          bool swap)
      : Dense(args, schedule, tile, tile_depth, swap), whole_(units) {
    const int most = schedule.stream.most_parts, clusters = schedule.stream.clusters;
    const int steps = args.steps(tile_depth);
    require(most == 1 || (cluster_splits * schedule.slices == 1 && most <= smaller(steps, 255)),
            "stream-K needs a K tile for each part, and no other split");
    const int cut = most > 1 ? units % clusters : 0;
    if (cut == 0) return;

    const int mains = smaller(clusters / cut, most), spare = clusters - mains * cut;
    const int turns = mains < most && spare > 0 ? ceil_div(cut, spare) : 0;
    if (turns > 0)
      tail_steps_ = larger(steps - mains * turns * kHandOverSteps, 0) / (mains * turns + 1);
    parts = mains + (tail_steps_ > 0);
    if (parts == 1) return;

    whole_ = units - cut, first_tail_ = whole_ + mains * cut, end_ = whole_ + parts * cut;
    helpers_ = tail_steps_ > 0 ? ceil_div(cut, turns) : 0;
    units = first_tail_ + helpers_;
    main_steps_ = (steps - tail_steps_) / mains, longer_mains_ = (steps - tail_steps_) % mains;
    cut_ = Divisor(cut), cut_count_ = cut;
  }

  struct Piece {
    // Among the tiles that are cut.
    int tile, part;
  };

  TORCHLASS_HOST_DEVICE Piece piece_of(int plane) const {
    const auto [part, tile] = cut_.divide(~plane);
    return {tile, part};
  }
  TORCHLASS_HOST_DEVICE int number_of(Piece piece) const {
    return piece.part * cut_count_ + piece.tile;
  }
  TORCHLASS_HOST_DEVICE int plane_of(Piece piece) const {
    return Dense::work(whole_ + piece.tile, {}).output_plane;
  }

  TORCHLASS_HOST_DEVICE WorkTile work(int unit, Seat seat, Progress = {}) const {
    const int plane = ~(unit - whole_);
    const Piece piece = unit < whole_ ? Piece{unit - whole_, 0} : piece_of(plane);
    WorkTile work = Dense::work(whole_ + piece.tile, seat);
    if (unit < whole_) return work;
    work.output_plane = plane;
    work.first_step = piece.part * main_steps_ + smaller(piece.part, longer_mains_);
    work.steps = unit < first_tail_ ? main_steps_ + (piece.part < longer_mains_) : tail_steps_;
    return work;
  }

  // Moves a helper on to its next tail.
  TORCHLASS_HOST_DEVICE bool continues(int& unit) const {
    return unit >= first_tail_ && (unit += helpers_) < end_;
  }

  TORCHLASS_HOST_DEVICE Share share_of(int plane, int split) const {
    return plane < 0 ? Share{piece_of(plane).part, parts} : Dense::share_of(plane, split);
  }

 private:
  int whole_, first_tail_ = INT_MAX, end_ = 0, helpers_ = 0, cut_count_ = 0;
  int main_steps_ = 0, longer_mains_ = 0, tail_steps_ = 0;
  Divisor cut_;
};

}  // namespace torchlass::scheduler
