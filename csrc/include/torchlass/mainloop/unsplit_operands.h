#pragma once

#include "torchlass/mainloop/recompute.h"
#include "torchlass/scheduler/dense.h"

namespace torchlass::mainloop {

// float32 operands as the caller gave them, for the sums that their pieces overflow.
template <int kSegments, int kStacked, int kTileDepth>
class UnsplitOperands {
 public:
  UnsplitOperands() = default;
  explicit UnsplitOperands(const gemm::Arguments& args)
      : segments_(args, kTileDepth), extent_{args.a.view.extent.row, args.b.view.extent.row} {
    const auto floats = [](const gemm::Operand& operand) {
      return (operand.unsplit ? operand.unsplit : operand.view.ref).as<const float>();
    };
    for (int i = 0; i < a_.kSize; ++i)
      a_[i] = floats(args.operand(false, i)), depths_[i] = args.depth(i);
    for (int i = 0; i < b_.kSize; ++i) b_[i] = floats(args.operand(true, i));
  }

  // `d` has all the steps of its plane of the output.
  template <class Map, bool kTransposed>
  TORCHLASS_DEVICE void recompute(auto& d, const scheduler::Dense& scheduler, int plane,
                                  Coord origin) const {
    const auto is_stored = [&](Coord at) { return at.row < extent_.row & at.col < extent_.col; };
    const auto product = [&](int part, Coord at, bool is_wanted) {
      const scheduler::Slice slice = scheduler.slice_of(plane);
      float sum = 0;
      TORCHLASS_NO_UNROLL
      for (int i = 0; i < kSegments; ++i) {
        const auto depth_at = [&](int step) {
          const int inside = smaller(larger(step, segments_.begin(i)), segments_.end(i));
          return smaller((inside - segments_.begin(i)) * kTileDepth, depths_[i]);
        };
        const auto row = [&](const TensorRef<const float>& matrix, int index) {
          return [first = matrix.pointer(slice.batch, {index, 0}),
                  stride = matrix.stride.col](int k) { return first[k * stride]; };
        };
        sum = add_products<8>(sum, is_wanted, depth_at(slice.first_step), depth_at(slice.end_step),
                              row(a_[i], at.row), row(b_[i * kStacked + part], at.col));
      }
      return sum;
    };
    recompute_non_finite<Map, kTransposed>(d, origin, is_stored, product);
  }

 private:
  Array<TensorRef<const float>, kSegments> a_;
  Array<TensorRef<const float>, kSegments * kStacked> b_;
  Array<int, kSegments> depths_;
  gemm::SegmentSteps<kSegments> segments_;
  Coord extent_;
};

}  // namespace torchlass::mainloop
