// The kernel for a few rows. It has no use for a weight twice, so threads load their own weights,
// with as many loads in flight as possible, and meet only to add their parts of K.
//
// A unit of work is a small tile of the output. `Weights` multiplies it, and `Finish` writes it.
#pragma once

#include <concepts>

#include "torchlass/arch/thread.h"
#include "torchlass/gemm/few_rows_sums.h"

namespace torchlass::gemm {

// What becomes of the totals. It is the kernel's parameter, so it holds the operands too.
template <class Finish, class Totals>
concept FewRowsFinish = requires(const Finish finish, int unit, Coord at, Totals totals) {
  { finish.units } -> std::convertible_to<int>;
  // Where an element of a unit's tile goes. It is corrected and written only if it is inside.
  { finish.target(unit, at).is_inside } -> std::convertible_to<bool>;
  finish.write(finish.target(unit, at), totals);
};

// How a thread's weights come, and meet the input. Every thread constructs one while the previous
// kernel may still be running, so the constructor is where to prefetch. Each call is given the
// Params, since nvcc may branch round a load whose address it has to read through a member.
template <class Weights, class Params = typename Weights::Params,
          class Sums = typename Weights::Sums>
concept FewRowsWeights =
    FewRowsFinish<Params, typename Sums::Totals> && Weights::kThreads >= Sums::kAdders &&
    requires(Weights weights, const Params params, Sums sums, typename Sums::Totals totals) {
      Weights(params);
      // Whether a block goes on to every gridDim.x-th unit. Otherwise each unit needs a block.
      { Weights::kIsPersistent } -> std::convertible_to<bool>;
      // Once the previous kernel has ended. It may have a barrier.
      weights.start(params);
      // Between them, the threads put each of this unit's sums once.
      weights.multiply(params, 0, sums);
      // What can only be done to a finished total. One thread calls it.
      weights.correct(params, params.target(0, Coord{}), totals);
    };

// For Weights that only multiply.
struct PlainWeights {
  static constexpr bool kIsPersistent = false;
  TORCHLASS_DEVICE explicit PlainWeights(const auto&) {}
  static TORCHLASS_DEVICE void start(const auto&) {}
  static TORCHLASS_DEVICE void correct(const auto&...) {}
};

template <class Weights>
__global__ void __launch_bounds__(Weights::kThreads, Weights::kBlocksPerSm)
    few_rows(const __grid_constant__ typename Weights::Params params) {
  static_assert(FewRowsWeights<Weights>);
  using Sums = typename Weights::Sums;
  // With two in turn, one barrier keeps a unit from overtaking the last one's reads.
  __shared__ Sums sums[Weights::kIsPersistent ? 2 : 1];

  Weights weights(params);
  // In this order, so that the next kernel may at once read whatever this one does not write.
  arch::wait_for_previous_kernel();
  arch::admit_next_kernel();
  weights.start(params);

  int unit = blockIdx.x, turn = 0;
  do {
    weights.multiply(params, unit, sums[turn]);
    __syncthreads();
    if (threadIdx.x < Sums::kAdders) {
      auto totals = sums[turn].totals(threadIdx.x);
      const auto target = params.target(unit, Sums::element_of(threadIdx.x));
      if (threadIdx.x % Sums::kLanes == 0 && target.is_inside) {
        weights.correct(params, target, totals);
        params.write(target, totals);
      }
    }
    unit += gridDim.x, turn ^= 1;
  } while (Weights::kIsPersistent && unit < params.units);
}

}  // namespace torchlass::gemm
