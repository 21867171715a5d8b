// The portable kernels (sm_80 and later). Each block computes one tile.
#pragma once

#include "torchlass/gemm/dot.h"
#include "torchlass/gemm/portable_float.h"
#include "torchlass/gemm/portable_half.h"
#include "torchlass/gemm/thin.h"
#include "torchlass/launch/launch.h"

namespace torchlass::gemm {

template <class Config>
using PortableGemm = std::conditional_t<sizeof(typename Config::ElementA) == 4,
                                        PortableFloatGemm<Config>, PortableHalfGemm<Config>>;

template <class Config>
__global__ void __launch_bounds__(PortableGemm<Config>::kThreads,
                                  PortableGemm<Config>::kBlocksPerSm)
    portable(const __grid_constant__ typename PortableGemm<Config>::Params params) {
  extern __shared__ __align__(1024) char shared[];
  arch::wait_for_previous_kernel();
  arch::admit_next_kernel();
  PortableGemm<Config>::run(params, shared);
}

template <class Gemm, auto kKernel, int kSharedBytes>
constexpr Kernel with_block_per_tile(const char* name, Coord reduction_span) {
  return {name, [](int) { return prepare(kKernel, Gemm::kThreads, kSharedBytes, 1); },
          [](const Arguments& args, const Schedule& schedule, int, cudaStream_t stream) {
            const typename Gemm::Params params(args, schedule);
            require(params.scheduler.cluster_size() == 1, "the portable kernel has no clusters");
            launch(kKernel, params,
                   {params.scheduler.units, Gemm::kThreads, kSharedBytes, 1, schedule.start_early},
                   stream);
          },
          reduction_span};
}

// A Config with no stages is for a few rows.
template <class Config>
constexpr Kernel portable_kernel(const char* name) {
  if constexpr (Config::kStages > 0) {
    using Gemm = PortableGemm<Config>;
    return with_block_per_tile<Gemm, portable<Config>, Gemm::kSharedBytes>(name,
                                                                           Gemm::kReductionSpan);
  } else {
    using Weights = std::conditional_t<sizeof(typename Config::ElementA) == 4, DotWeights<Config>,
                                       ThinWeights<Config>>;
    return with_block_per_tile<Weights, few_rows<Weights>, 0>(name, {});
  }
}

}  // namespace torchlass::gemm
