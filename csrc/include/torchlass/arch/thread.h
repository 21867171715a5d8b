// Who a thread is, and how it meets the others.
#pragma once

#include <cstdint>

#include "torchlass/core/shape.h"

namespace torchlass::arch {

// Tells the compiler that all lanes hold the same value, so that it can use uniform registers.
TORCHLASS_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// Gives every lane the value of lane 0.
TORCHLASS_DEVICE uint64_t of_first_lane(uint64_t value) { return __shfl_sync(~0u, value, 0); }

TORCHLASS_DEVICE char* uniform_shared(char* pointer) {
  const unsigned address = uniform(__cvta_generic_to_shared(pointer));
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

TORCHLASS_DEVICE int warp_index() { return uniform(threadIdx.x / kWarpSize); }

// Like __syncthreads, but warps may come to it at different places in the code.
TORCHLASS_DEVICE void block_sync() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Read afresh on each call. Addresses derived from it then stay out of the main loop's registers.
TORCHLASS_DEVICE int lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < kWarpSize);
  return lane;
}

// A register copy that the compiler cannot turn into an indexed load.
TORCHLASS_HOST_DEVICE float opaque_copy(float value) {
#ifdef __CUDA_ARCH__
  asm volatile("mov.b32 %0, %1;" : "=f"(value) : "f"(float{value}));
#endif
  return value;
}

// A copy that the compiler cannot move out of a loop.
TORCHLASS_DEVICE int opaque_copy(int value) {
  asm volatile("mov.b32 %0, %1;" : "=r"(value) : "r"(int{value}));
  return value;
}

// True in one lane of a converged warp, always the same one. sm_90 and later.
TORCHLASS_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

template <int kRegisters>
TORCHLASS_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TORCHLASS_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Waits until the stream's previous kernel has ended. Before this, a kernel that was launched early
// may prefetch, but may not write global memory or rely on what a running kernel could write.
TORCHLASS_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the stream's next kernel begin its set-up, once every block has said so or ended.
TORCHLASS_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace torchlass::arch
