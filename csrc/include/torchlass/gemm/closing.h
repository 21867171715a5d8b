// What decoding's kernel cannot do a pair at a time: norms of its outputs, and the rotation that
// follows them. The last block to finish does it in place, so no block waits for another.
//
// It takes one row. For more, one block is slower than a pass.
#pragma once

#include <cuda/atomic>

#include "torchlass/gemm/normed.h"
#include "torchlass/pass/rope.h"

namespace torchlass::gemm {

struct ClosingParams : NormedParams {
  // It is zero between launches.
  unsigned* finished_blocks;
  Array<pass::Norm, 2> norms;
  // Its blocks are the last one's warps.
  pass::RopeParams rope{};

  ClosingParams(const NormedLayers& args, int step_depth, const Closing& closing, unsigned* counter)
      : NormedParams(args, step_depth), finished_blocks(counter), norms(closing.norms) {
    if (!closing.rotation.width) return;
    rope = pass::RopeParams::lower(closing.rotation, pass::RopeLane<bfloat16>::kHeads);
    const int of_keys = larger(kWarps * rope.tasks[1] / (rope.tasks[0] + rope.tasks[1]), 1);
    rope.blocks = {kWarps - of_keys, of_keys};
  }

  // These would otherwise come from DRAM, with the whole chip waiting. Every block takes part,
  // which also brings these parameters into its SM's cache.
  TORCHLASS_DEVICE void prefetch_weights() const {
    const int col = (threadIdx.x * gridDim.x + blockIdx.x) * 32;
    TORCHLASS_UNROLL
    for (int i = 0; i < 2; ++i) {
      const pass::Rows& of_heads = rope.rotation.heads[i].weight;
      if (norms[i].weight && col < norms[i].width) arch::prefetch_l2(norms[i].weight.at(col));
      if (of_heads && col < rope.rotation.width) arch::prefetch_l2(of_heads.at(col));
    }
  }
};

// If so, it sees what all the others wrote, and the counter is zero again.
TORCHLASS_DEVICE bool is_last_block(unsigned* counter) {
  bool is_last = false;
  __syncthreads();
  if (threadIdx.x == 0) {
    cuda::atomic_ref<unsigned, cuda::thread_scope_device> finished(*counter);
    is_last = finished.fetch_add(1, cuda::memory_order_acq_rel) == gridDim.x - 1;
    if (is_last) finished.store(0, cuda::memory_order_relaxed);
  }
  return __syncthreads_or(is_last);
}

template <class Element>
TORCHLASS_DEVICE void normalize_row(const pass::Norm& norm, pass::BlockSum<1>& block_sum) {
  constexpr int kStride = NormedParams::kThreads * pass::kPackWidth;
  constexpr int kPacks = pass::kMaxRowWidth / kStride;
  pass::Pack<Element> inputs[kPacks], weights[kPacks], addends[kPacks];
  const int first = threadIdx.x * pass::kPackWidth;
  TORCHLASS_UNROLL
  for (int pack = 0, col = first; pack < kPacks; ++pack, col += kStride) {
    inputs[pack].load(norm.input, col, col < norm.width);
    weights[pack].load(norm.weight, col, col < norm.width);
    addends[pack].load(norm.addend, col, col < norm.width);
  }
  float sum = 0;
  TORCHLASS_UNROLL
  for (const auto& pack : inputs) {
    const pass::Floats x = pack.widen(norm.input);
    TORCHLASS_UNROLL
    for (int i = 0; i < pass::kPackWidth; ++i) sum = fmaf(x[i], x[i], sum);
  }
  const float scale = rsqrtf(block_sum({sum})[0] / norm.width + norm.epsilon);
  TORCHLASS_UNROLL
  for (int pack = 0, col = first; pack < kPacks; ++pack, col += kStride) {
    if (col >= norm.width) break;
    const pass::Floats x = inputs[pack].widen(norm.input), w = weights[pack].widen(norm.weight);
    pass::Floats y = addends[pack].widen(norm.addend);
    TORCHLASS_UNROLL
    for (int i = 0; i < pass::kPackWidth; ++i)
      y[i] = fmaf(x[i] * scale, w[i] + norm.weight_offset, y[i]);
    pass::Pack<Element>::write(norm.output, col, y);
  }
}

template <class Weights>
__global__ void __launch_bounds__(NormedParams::kThreads, 2)
    closed_layers(const __grid_constant__ ClosingParams params) {
  using Element = typename Weights::Element;
  params.prefetch_weights();
  run_normed_layers<Weights>(params);
  if (!is_last_block(params.finished_blocks)) return;
  pass::BlockSum<1> block_sum;
  TORCHLASS_NO_UNROLL
  for (const pass::Norm& norm : params.norms.items) {
    if (norm.rows) normalize_row<Element>(norm, block_sum);
  }
  if (!params.rope.rotation.width) return;
  __syncthreads();
  pass::RopeLane<Element, kWarpSize>(params.rope, threadIdx.x / kWarpSize).forward();
}

}  // namespace torchlass::gemm
