// Writes placements, one element at a time.
#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/launch/placements.h"

namespace torchlass::pass {

struct PlacerParams {
  static constexpr int kThreads = 256, kInFlight = 8, kElementsPerBlock = kInFlight * kThreads;

  Placements placements;
  // Where each placement's blocks end in the grid.
  Array<int, Placements::kSize> ends;
};

static __global__ void __launch_bounds__(PlacerParams::kThreads)
    place_matrices(const __grid_constant__ PlacerParams params) {
  using P = PlacerParams;
  int which = 0;
  while (blockIdx.x >= params.ends[which]) ++which;
  const Placement& placement = params.placements[which];
  const int first = (params.ends[which] - 1 - blockIdx.x) * P::kElementsPerBlock + threadIdx.x;
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();
  placement.write<P::kInFlight>(first, P::kThreads);
}

}  // namespace torchlass::pass
