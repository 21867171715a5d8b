// The portable kernels (sm_80 and later). Each block computes one tile.
#pragma once

#include "torchlass/gemm/dot.h"
#include "torchlass/gemm/portable_float.h"
#include "torchlass/gemm/portable_half.h"
#include "torchlass/gemm/thin.h"
#include "torchlass/launch/launch.h"

namespace torchlass::gemm {

template <class Config, bool kHasRing = (Config::kStages > 0)>
using PortableGemm =
    std::conditional_t<sizeof(typename Config::ElementA) == 4,
                       std::conditional_t<kHasRing, PortableFloatGemm<Config>, DotGemm<Config>>,
                       std::conditional_t<kHasRing, PortableHalfGemm<Config>, ThinGemm<Config>>>;

template <class Config>
__global__ void __launch_bounds__(PortableGemm<Config>::kThreads,
                                  PortableGemm<Config>::kBlocksPerSm)
    portable(const __grid_constant__ typename PortableGemm<Config>::Params params) {
  extern __shared__ __align__(1024) char shared[];
  arch::wait_for_previous_kernel();
  arch::admit_next_kernel();
  PortableGemm<Config>::run(params, shared);
}

template <class Config>
constexpr Kernel portable_kernel(const char* name) {
  using Gemm = PortableGemm<Config>;
  return {
      name, [](int) { return prepare(portable<Config>, Gemm::kThreads, Gemm::kSharedBytes, 1); },
      [](const Arguments& args, const Schedule& schedule, int, cudaStream_t stream) {
        const typename Gemm::Params params(args, schedule);
        require(params.scheduler.cluster_size() == 1, "the portable kernel has no clusters");
        launch(
            portable<Config>, params,
            {params.scheduler.units, Gemm::kThreads, Gemm::kSharedBytes, 1, schedule.start_early},
            stream);
      },
      Gemm::kReductionSpan};
}

}  // namespace torchlass::gemm
