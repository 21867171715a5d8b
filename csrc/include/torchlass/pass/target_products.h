// Each token's logit at its target, before the GEMM that needs it as a shift.
#pragma once

#include "torchlass/launch/logits.h"
#include "torchlass/pass/block_sum.h"

namespace torchlass::pass {

inline constexpr int kTargetThreads = 128;

// Over every `step`th column from `first`.
template <class Element>
TORCHLASS_HOST_DEVICE float target_product(const TargetProducts& products, int row, int first,
                                           int step) {
  const auto input = products.input.as<const Element>();
  const auto weight = products.weight.as<const Element>();
  const int target = products.targets[row];
  float sum = 0;
#pragma unroll 8
  for (int col = first; col < input.extent.col; col += step)
    sum = fmaf(to_float(input.at(0, {row, col})), to_float(*weight.pointer(0, {target, col})), sum);
  return sum;
}

// A block has one token.
template <class Element>
__global__ void multiply_targets(const __grid_constant__ TargetProducts products) {
  const float own = target_product<Element>(products, blockIdx.x, threadIdx.x, kTargetThreads);
  const float sum = BlockSum<1>()({own})[0];
  if (threadIdx.x == 0) products.result[blockIdx.x] = sum;
}

}  // namespace torchlass::pass
