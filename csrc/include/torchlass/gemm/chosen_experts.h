// An expert layer as two launches of dot products. Where choices seldom share an expert, sorting
// them saves no read of the weights. Blocks that could share one are neighbours, and meet in L2.
#pragma once

#include "torchlass/launch/chosen_experts.h"
#include "torchlass/pass/block_sum.h"

namespace torchlass::gemm {

inline constexpr int kChosenWarps = 8, kChosenThreads = kChosenWarps * kWarpSize;
// Of the output, for one block.
inline constexpr int kChosenCols = 4;

TORCHLASS_DEVICE float dot(const pass::Floats& a, const pass::Floats& b) {
  float sum = 0;
  TORCHLASS_UNROLL
  for (int i = 0; i < pass::kPackWidth; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

// A warp has one choice's gate and up of one column.
template <class Element>
__global__ void __launch_bounds__(kChosenThreads)
    chosen_hidden(const __grid_constant__ ChosenExperts args) {
  constexpr int kInFlight = 4, kStep = kWarpSize * pass::kPackWidth;
  const int count = args.tokens * args.top_k, choice = blockIdx.x % count;
  const int col = blockIdx.x / count * kChosenWarps + threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  // In this order, so that the next kernel may read all but the hidden rows from its start.
  arch::wait_for_previous_kernel();
  arch::admit_next_kernel();
  const int expert = args.expert_of(choice);
  if (expert < 0) return;

  const pass::Rows &input = args.input, &weight = args.first_weight;
  Array<float, 2> sums{};
  for (int first = lane * pass::kPackWidth; first < args.features; first += kInFlight * kStep) {
    pass::Pack<Element> xs[kInFlight], rows[kInFlight][2];
    TORCHLASS_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int k = first + i * kStep;
      rows[i][0].load(weight, weight.offset(expert, col) + k, k < args.features);
      rows[i][1].load(weight, weight.offset(expert, args.width + col) + k, k < args.features);
      xs[i].load(input, input.offset(choice / args.top_k) + k, k < args.features);
    }
    TORCHLASS_UNROLL
    for (int i = 0; i < 2 * kInFlight; ++i)
      sums[i % 2] += dot(xs[i / 2].widen(input), rows[i / 2][i % 2].widen(weight));
  }
  sums = pass::warp_sum(sums);
  if (lane == 0) args.write_hidden(choice, col, sums[0], sums[1]);
}

// A block has a few columns of one token. Its K runs through all of that token's choices.
template <class Element>
__global__ void __launch_bounds__(kChosenThreads)
    chosen_output(const __grid_constant__ ChosenExperts args) {
  constexpr int kInFlight = 2, kStep = kChosenThreads * pass::kPackWidth;
  const int token = blockIdx.x % args.tokens, col = blockIdx.x / args.tokens * kChosenCols;
  const pass::Rows &hidden = args.hidden, &weight = args.last_weight;
  const int depth = args.top_k * args.width;
  arch::admit_next_kernel();

  Array<float, kChosenCols> sums{};
  for (int start = 0; start < depth; start += kInFlight * kStep) {
    pass::Pack<Element> xs[kInFlight], rows[kInFlight][kChosenCols];
    float factors[kInFlight];
    int experts[kInFlight];
    const auto place = [&](int i) {
      return start + i * kStep + int(threadIdx.x) * pass::kPackWidth;
    };
    TORCHLASS_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int nth = place(i) / args.width, k = place(i) % args.width;
      experts[i] = place(i) < depth ? args.expert_of(token * args.top_k + nth) : -1;
      TORCHLASS_UNROLL
      for (int j = 0; j < kChosenCols; ++j)
        rows[i][j].load(weight, weight.offset(experts[i], col + j) + k, experts[i] >= 0);
      factors[i] = experts[i] >= 0 ? args.routing_weight(token, nth) : 0;
    }
    arch::wait_for_previous_kernel();
    TORCHLASS_UNROLL
    for (int i = 0; i < kInFlight; ++i)
      xs[i].load(hidden, int64_t{token} * depth + place(i), experts[i] >= 0);
    TORCHLASS_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      TORCHLASS_UNROLL
      for (int j = 0; j < kChosenCols; ++j)
        sums[j] += factors[i] * dot(xs[i].widen(hidden), rows[i][j].widen(weight));
    }
  }
  sums = pass::BlockSum<kChosenCols>()(sums);
  TORCHLASS_UNROLL
  for (int j = 0; j < kChosenCols; ++j) {
    if (threadIdx.x == j * kWarpSize) args.write_output(token, col + j, sums[j]);
  }
}

}  // namespace torchlass::gemm
