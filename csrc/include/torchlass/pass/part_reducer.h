// The second half of an epilogue's reduction: combines the warps' parts in a fixed order.
#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/launch/launch.h"

namespace torchlass::pass {

struct PartReducerParams {
  static constexpr int kWarps = 16;

  // One row of `length` for each part.
  const float* partials;
  float* result;
  int parts, length;
  // If given, only this many results are wanted.
  const int* count;
};

// A block has 32 results, and its warps take the parts in turn.
template <class Combine>
__global__ void reduce_parts(const __grid_constant__ PartReducerParams params) {
  __shared__ float of_warps[PartReducerParams::kWarps][kWarpSize];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int index = blockIdx.x * kWarpSize + lane;
  arch::wait_for_previous_kernel();
  arch::admit_next_kernel();

  const bool is_wanted = index < params.length && (!params.count || index < __ldcg(params.count));
  float value = Combine::kIdentity;
#pragma unroll 8
  for (int64_t part = warp; is_wanted && part < params.parts; part += params.kWarps)
    value = Combine::combine(value, __ldcg(params.partials + part * params.length + index));
  of_warps[warp][lane] = value;
  __syncthreads();
  if (warp > 0 || !is_wanted) return;
  for (int i = 1; i < params.kWarps; ++i) value = Combine::combine(value, of_warps[i][lane]);
  params.result[index] = value;
}

template <class Combine>
void launch_part_reducer(const PartReducerParams& params, bool start_early, cudaStream_t stream) {
  gemm::launch(reduce_parts<Combine>, params,
               {.blocks = ceil_div(params.length, kWarpSize),
                .threads = params.kWarps * kWarpSize,
                .start_early = start_early},
               stream);
}

}  // namespace torchlass::pass
