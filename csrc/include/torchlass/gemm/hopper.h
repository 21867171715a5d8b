// The Hopper kernel (sm_90a): persistent, warp-specialised, TMA in and wgmma.
//
// The last warpgroup is the producer, which fills a ring of stages. The others are consumers:
//   cooperative  all share each tile and split its rows;
//   ping-pong    two take alternate tiles, so one's epilogue hides under the other's main loop.
//
// Barriers:
//   full[stage]   the producer's arrival plus the stage's bytes. A tile's first stage also carries
//                 its Assignment, so readers need no scheduler. An empty one ends the kernel.
//   empty[stage]  one arrival per reading warp, from every block that shares the loads.
//   turns         a consumer's wgmmas are queued, so the other's may follow: a tile's in ping-pong,
//                 and a step's with float32.
#pragma once

#include "torchlass/gemm/hopper_consumer.h"
#include "torchlass/gemm/hopper_producer.h"
#include "torchlass/gemm/launch.h"

namespace torchlass::gemm {

template <class Config>
__global__ void __launch_bounds__(HopperTraits<Config>::kThreads, Config::kBlocksPerSm)
    hopper(const __grid_constant__ typename HopperTraits<Config>::Params params) {
  using T = HopperTraits<Config>;
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename T::Shared*>(memory);
  auto& control = shared.control;
  const TileScheduler& scheduler = params.scheduler;
  const int warp = arch::warp_index();

  if (warp == 0 && arch::elect_one()) {
    const bool summing = T::kSumsOperand && params.sums.destination;
    control.pipeline.init((T::kWarpsPerTile + summing * T::kSummingWarps) *
                          scheduler.blocks_per_split());
    for (arch::Mbarrier& delivered : control.delivered) delivered.init(1);
    if (T::kTakesTurns) {
      control.turns.init(arch::kWarpgroupWarps);
      control.next_cursor[0] = {};
      for (int& taken : control.turns_taken) taken = 0;
    }
    control.mailbox.init(scheduler.cluster_size());
    arch::Mbarrier::fence_init();
  }
  if (warp == T::kConsumerWarps && arch::elect_one()) {
    T::LoaderA::prefetch_maps(params.a);
    T::LoaderB::prefetch_maps(params.b);
  }
  __syncthreads();
  if (scheduler.cluster_size() > 1) arch::cluster_sync_relaxed();

  if (warp >= T::kConsumerWarps) {
    if constexpr (T::kMoveRegisters) arch::shrink_registers<T::kProducerRegisters>();
    // Otherwise each step would find the block's shared window again, in a slow special register.
    auto& held = *reinterpret_cast<typename T::Shared*>(arch::uniform_shared(memory));
    HopperProducer<T>(params, held).run(warp - T::kConsumerWarps);
  } else {
    if constexpr (T::kMoveRegisters) arch::grow_registers<T::kConsumerRegisters>();
    HopperConsumer<T>(params, shared).run(warp);
  }
}

template <class Config>
constexpr Kernel hopper_kernel(const char* name) {
  using Traits = HopperTraits<Config>;
  constexpr int kSharedBytes = sizeof(typename Traits::Shared);
  return {name,
          [](int cluster_size) {
            return prepare(hopper<Config>, Traits::kThreads, kSharedBytes, cluster_size);
          },
          [](const Arguments& args, const Schedule& schedule, int resident_clusters,
             cudaStream_t stream) {
            const typename Traits::Params params(args, schedule);
            const int units = params.scheduler.units, size = params.scheduler.cluster_size();
            // A split overwrites the ring, so such a cluster does one unit only.
            const int clusters =
                schedule.cluster_splits > 1 ? units : smaller(units, resident_clusters);
            launch(hopper<Config>, params,
                   {clusters * size, Traits::kThreads, kSharedBytes, size, true}, stream);
          }};
}

}  // namespace torchlass::gemm
