// The kernel for a few rows. It uses each weight only once, so threads load their own weights, with
// as many loads in flight as possible, and meet only to add their parts of K.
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
    FewRowsFinish<Params, typename Sums::Totals> &&
    Weights::kThreads >= Weights::kUnitsAtOnce * Sums::kAdders &&
    requires(Weights weights, const Params params, Sums sums, typename Sums::Totals totals) {
      Weights(params);
      // How many units a block finishes together, since that takes as long as finishing one. With
      // several, it goes on to every gridDim.x-th unit. Otherwise each unit needs a block.
      { Weights::kUnitsAtOnce } -> std::convertible_to<int>;
      // Whether it admits the next kernel itself, some time after `start` is called.
      { Weights::kAdmitsLate } -> std::convertible_to<bool>;
      // Called once the previous kernel has ended. All threads call it, so it may have a barrier.
      weights.start(params);
      // Multiplies one unit. Together, the threads write each element of `sums` once.
      weights.multiply(params, 0, sums);
      // Adjusts a finished total, such as by a norm's factor. One thread calls it for each.
      weights.correct(params, params.target(0, Coord{}), totals);
    };

// For Weights that only multiply.
struct PlainWeights {
  static constexpr int kUnitsAtOnce = 1;
  static constexpr bool kAdmitsLate = false;
  TORCHLASS_DEVICE explicit PlainWeights(const auto&) {}
  static TORCHLASS_DEVICE void start(const auto&) {}
  static TORCHLASS_DEVICE void correct(const auto&...) {}
};

template <class Weights>
__global__ void __launch_bounds__(Weights::kThreads, Weights::kBlocksPerSm)
    few_rows(const __grid_constant__ typename Weights::Params params) {
  static_assert(FewRowsWeights<Weights>);
  using Sums = typename Weights::Sums;
  constexpr int kAtOnce = Weights::kUnitsAtOnce;
  __shared__ Sums sums[kAtOnce];

  Weights weights(params);
  // In this order, so that the next kernel may at once read whatever this one does not write.
  arch::wait_for_previous_kernel();
  if (!Weights::kAdmitsLate) arch::admit_next_kernel();
  weights.start(params);

  const unsigned own = kAtOnce > 1 ? threadIdx.x / Sums::kAdders : 0,
                 adder = threadIdx.x - own * Sums::kAdders;
  for (int first = blockIdx.x;;) {
    int next = first, count = 0;
    TORCHLASS_NO_UNROLL
    do {
      weights.multiply(params, next, sums[count]);
      next += gridDim.x;
    } while (++count < kAtOnce && next < params.units);
    __syncthreads();
    if (threadIdx.x < count * Sums::kAdders) {
      auto totals = sums[own].totals(adder);
      const auto target = params.target(first + own * gridDim.x, Sums::element_of(adder));
      if (adder % Sums::kLanes == 0 && target.is_inside) {
        weights.correct(params, target, totals);
        params.write(target, totals);
      }
    }
    if (kAtOnce == 1 || (first = next) >= params.units) return;
    __syncthreads();
  }
}

}  // namespace torchlass::gemm
