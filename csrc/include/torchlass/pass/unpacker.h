#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/launch/unpacked.h"

namespace torchlass::pass {

inline constexpr int kUnpackerThreads = 128;

// A block has one row.
template <class Element>
__global__ void __launch_bounds__(kUnpackerThreads) unpack(const __grid_constant__ Unpacked work) {
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();
  for (int chunk = threadIdx.x; chunk < work.chunks_per_row(); chunk += kUnpackerThreads)
    work.write<Element>(blockIdx.x, chunk);
}

}  // namespace torchlass::pass
