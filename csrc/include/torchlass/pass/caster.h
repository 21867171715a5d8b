// Rounds several float32 tensors to 16 bits in one launch.
#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/pass/pack.h"

namespace torchlass::pass {

struct CasterParams {
  static constexpr int kThreads = 256, kInFlight = 2, kPacksPerBlock = kInFlight * kThreads;

  Casts casts;
  // Of each tensor's blocks.
  Array<int, kMaxCasts> ends;
};

static __global__ void __launch_bounds__(CasterParams::kThreads)
    cast_tensors(const __grid_constant__ CasterParams params) {
  using P = CasterParams;
  int index = 0;
  while (blockIdx.x >= params.ends[index]) ++index;
  const Cast& cast = params.casts[index];
  const int64_t first = int64_t(params.ends[index] - 1 - blockIdx.x) * P::kPacksPerBlock;
  const auto offset = [&](int i) { return (first + i * P::kThreads + threadIdx.x) * kPackWidth; };
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();

  AnyPack packs[P::kInFlight];
  TORCHLASS_UNROLL
  for (int i = 0; i < P::kInFlight; ++i)
    packs[i].load(cast.from, offset(i), offset(i) < cast.count);
  TORCHLASS_UNROLL
  for (int i = 0; i < P::kInFlight; ++i) {
    if (offset(i) < cast.count) AnyPack::write(cast.to, offset(i), packs[i].widen(cast.from));
  }
}

}  // namespace torchlass::pass
