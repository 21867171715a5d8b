// The second half of split-K through a workspace: sums the fp32 slices in order, then runs the
// functor.
#pragma once

#include "torchlass/epilogue/direct.h"
#include "torchlass/launch/launch.h"

namespace torchlass::pass {

template <class Output>
struct SliceReducerParams {
  // Planes as in Schedule::slices, packed, with rows padded to whole quads.
  const float4* partials;
  int slices, quads_per_row, quads_per_slice;
  Output output;
};

template <class Output>
__global__ void reduce_slices(const __grid_constant__ SliceReducerParams<Output> params) {
  const int quad = blockIdx.x * blockDim.x + threadIdx.x;
  const int row = quad / params.quads_per_row, col = quad % params.quads_per_row * 4;
  const int rows = params.output.extent.row;
  arch::wait_for_previous_kernel();
  arch::admit_next_kernel();
  if (quad >= params.quads_per_slice) return;

  float sum[4] = {};
#pragma unroll 8
  for (int slice = 0; slice < params.slices; ++slice) {
    const float4 part = __ldcg(params.partials + slice * params.quads_per_slice + quad);
    sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
  }
  epilogue::Place<4> place{row / rows};
  TORCHLASS_UNROLL
  for (int i = 0; i < 4; ++i) place.at[i] = {row % rows, col + i};
  params.output.run(place, {{{sum[0], sum[1], sum[2], sum[3]}}});
}

template <class Op>
void launch_slice_reducer(const float* partials, int slices, const epilogue::Arguments& args,
                          bool start_early, cudaStream_t stream) {
  using Output = epilogue::DirectOutput<Op>;
  constexpr int kThreads = 256;
  const int quads_per_row = ceil_div(args.extent.col, 4),
            quads = args.batches * args.extent.row * quads_per_row;
  gemm::launch(
      reduce_slices<Output>,
      {reinterpret_cast<const float4*>(partials), slices, quads_per_row, quads, Output(args)},
      {.blocks = ceil_div(quads, kThreads), .threads = kThreads, .start_early = start_early},
      stream);
}

}  // namespace torchlass::pass
