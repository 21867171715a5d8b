// The second half of split-K through a workspace: sums the fp32 slices in order, then runs the
// functor.
#pragma once

#include "torchlass/epilogue/direct.h"
#include "torchlass/gemm/launch.h"

namespace torchlass::gemm {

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
  TORCHLASS_UNROLL
  for (int i = 0; i < 4; ++i) params.output.store(row / rows, {row % rows, col + i}, {sum[i]});
}

template <class OutputOp, class Element, class ElementOut>
void launch_slice_reducer(const float* partials, int slices, const epilogue::Arguments& args,
                          bool start_early, cudaStream_t stream) {
  using Output = epilogue::DirectOutput<OutputOp, Element, epilogue::RoundToNearest<ElementOut>>;
  constexpr int kThreads = 256;
  const int quads_per_row = ceil_div(args.extent.col, 4),
            quads = args.batches * args.extent.row * quads_per_row;
  launch(reduce_slices<Output>,
         {reinterpret_cast<const float4*>(partials), slices, quads_per_row, quads, Output(args)},
         {.blocks = ceil_div(quads, kThreads), .threads = kThreads, .start_early = start_early},
         stream);
}

}  // namespace torchlass::gemm
