// An expert layer as two launches of dot products. Where choices seldom share an expert, sorting
// them saves no read of the weights. Neighbouring blocks have the same columns, so choices that do
// share an expert find its weights in L2.
#pragma once

#include "torchlass/gemm/few_rows.h"
#include "torchlass/launch/chosen_experts.h"
#include "torchlass/pass/pack.h"

namespace torchlass::gemm {

TORCHLASS_DEVICE float dot(const pass::Floats& a, const pass::Floats& b) {
  float sum = 0;
  TORCHLASS_UNROLL
  for (int i = 0; i < pass::kPackWidth; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

// What both launches' Finishes share. A unit is a few columns of one row of the result.
template <int kCols>
struct ExpertFinish : ChosenExperts {
  int rows, units;

  ExpertFinish(const ChosenExperts& args, Coord extent)
      : ChosenExperts(args), rows(extent.row), units(rows * (extent.col / kCols)) {}

  struct Target : Coord {
    static constexpr bool is_inside = true;
  };

  TORCHLASS_HOST_DEVICE Target target(unsigned unit, Coord at = {}) const {
    return {{int(unit % rows), int(unit / rows) * kCols + at.col}};
  }
};

// The first launch has a row for each choice. A warp has the gate and up of one column.
template <class Element>
struct HiddenWeights : PlainWeights {
  using PlainWeights::PlainWeights;
  static constexpr int kCols = 8, kThreads = kCols * kWarpSize, kBlocksPerSm = 6;
  static constexpr int kInFlight = 2, kStep = kWarpSize * pass::kPackWidth;
  using Sums = PartSums<1, kCols, 2, kWarpSize>;

  struct Params : ExpertFinish<kCols> {
    explicit Params(const ChosenExperts& args)
        : ExpertFinish<kCols>(args, {args.tokens * args.top_k, args.width}) {}

    TORCHLASS_DEVICE void write(Coord to, Array<float, 2> totals) const {
      if (this->expert_of(to.row) >= 0) this->write_hidden(to.row, to.col, totals[0], totals[1]);
    }
  };

  static TORCHLASS_DEVICE void multiply(const Params& args, int unit, Sums& parts) {
    const int warp = threadIdx.x / kWarpSize % kCols, lane = threadIdx.x % kWarpSize;
    const auto [choice, col] = args.target(unit, {0, warp});
    const int expert = args.expert_of(choice), depth = expert < 0 ? 0 : args.features;
    const pass::Rows &input = args.input, &weight = args.first_weight;
    float sums[2]{};
    TORCHLASS_NO_UNROLL
    for (int first = lane * pass::kPackWidth; first < depth; first += kInFlight * kStep) {
      pass::Pack<Element> xs[kInFlight], rows[kInFlight][2];
      TORCHLASS_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int k = first + i * kStep;
        rows[i][0].load(weight, weight.offset(expert, col) + k, k < depth);
        rows[i][1].load(weight, weight.offset(expert, args.width + col) + k, k < depth);
        xs[i].load(input, input.offset(choice / args.top_k) + k, k < depth);
      }
      TORCHLASS_UNROLL
      for (int i = 0; i < 2 * kInFlight; ++i)
        sums[i % 2] += dot(xs[i / 2].widen(input), rows[i / 2][i % 2].widen(weight));
    }
    parts.at(lane, 0, warp) = sums[0], parts.at(lane, 0, kCols + warp) = sums[1];
  }
};

// The second launch has a row for each token, whose K runs through all of its choices.
template <class Element>
class OutputWeights : public PlainWeights {
 public:
  static constexpr int kCols = 4, kThreads = 256, kBlocksPerSm = 4;
  static constexpr int kInFlight = 2, kStep = kThreads * pass::kPackWidth;
  using Sums = PartSums<1, kCols, 1, kThreads>;

  struct Params : ExpertFinish<kCols> {
    explicit Params(const ChosenExperts& args)
        : ExpertFinish<kCols>(args, {args.tokens, args.features}) {}

    TORCHLASS_DEVICE void write(Coord to, Array<float, 1> totals) const {
      this->write_output(to.row, to.col, totals[0]);
    }
  };

  // The weights need not wait for the first launch, which writes only the hidden rows.
  TORCHLASS_DEVICE explicit OutputWeights(const Params& args) : PlainWeights(args) {
    request(args, 0);
  }

  TORCHLASS_DEVICE void multiply(const Params& args, int unit, Sums& parts) {
    const int token = args.target(unit).row, depth = args.top_k * args.width;
    float sums[kCols]{};
    TORCHLASS_NO_UNROLL
    for (int first = 0; first < depth; first += kInFlight * kStep) {
      if (first > 0) request(args, first);
      pass::Pack<Element> xs[kInFlight];
      TORCHLASS_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        xs[i].load(args.hidden, int64_t{token} * depth + place(first, i), experts_[i] >= 0);
      TORCHLASS_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        TORCHLASS_UNROLL
        for (int j = 0; j < kCols; ++j)
          sums[j] +=
              factors_[i] * dot(xs[i].widen(args.hidden), rows_[i][j].widen(args.last_weight));
      }
    }
    TORCHLASS_UNROLL
    for (int j = 0; j < kCols; ++j) parts.at(threadIdx.x, 0, j) = sums[j];
  }

 private:
  static TORCHLASS_DEVICE int place(int first, int i) {
    return first + i * kStep + threadIdx.x * pass::kPackWidth;
  }

  TORCHLASS_DEVICE void request(const Params& args, int first) {
    const auto [token, col] = args.target(blockIdx.x);
    const pass::Rows& weight = args.last_weight;
    TORCHLASS_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int nth = place(first, i) / args.width, k = place(first, i) % args.width;
      experts_[i] = nth < args.top_k ? args.expert_of(token * args.top_k + nth) : -1;
      TORCHLASS_UNROLL
      for (int j = 0; j < kCols; ++j)
        rows_[i][j].load(weight, weight.offset(experts_[i], col + j) + k, experts_[i] >= 0);
    }
    // Routing weights come last: converting one waits for its load, and would delay later loads.
    TORCHLASS_UNROLL
    for (int i = 0; i < kInFlight; ++i)
      factors_[i] = experts_[i] >= 0 ? args.routing_weight(token, place(first, i) / args.width) : 0;
  }

  pass::Pack<Element> rows_[kInFlight][kCols];
  int experts_[kInFlight];
  float factors_[kInFlight];
};

}  // namespace torchlass::gemm
