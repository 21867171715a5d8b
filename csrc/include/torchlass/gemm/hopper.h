// The Hopper kernel (sm_90a): persistent, warp-specialised, TMA in and wgmma.
//
// The last warpgroup is the producer, which fills a ring of stages. The others are consumers:
//   cooperative  all share each tile and split its rows;
//   ping-pong    two take alternate tiles, so one's epilogue hides under the other's main loop.
//
// Barriers:
//   full[stage]   the producer's arrival, each gathering thread's, and the stage's bytes. A tile's
//                 first stage also carries its Assignment, so readers need no scheduler. An empty
//                 one ends the kernel.
//   empty[stage]  one arrival per reading warp, from every block that shares the loads.
//   turns         a consumer's wgmmas are queued, so the other's may follow: a tile's in ping-pong,
//                 and a step's with float32.
#pragma once

#include "torchlass/gemm/hopper_consumer.h"
#include "torchlass/gemm/hopper_producer.h"
#include "torchlass/launch/launch.h"

namespace torchlass::gemm {

// `H` is a Hopper<Mainloop, Scheduler, Epilogue>.
template <class H>
__global__ void __launch_bounds__(H::kThreads, H::Mainloop::kBlocksPerSm)
    hopper(const __grid_constant__ typename H::Params params) {
  using Mainloop = typename H::Mainloop;
  extern __shared__ __align__(1024) char memory[];
  if (params.scheduler.is_skipped()) return;
  auto& control = *reinterpret_cast<typename H::Control*>(memory);
  const int warp = arch::warp_index(), cluster_size = params.scheduler.cluster_size();

  if (warp == 0 && arch::elect_one()) {
    const bool summing = Mainloop::kSumsOperand && params.sums.destination;
    control.ring.init(
        1 + Mainloop::kGatheringWarps * kWarpSize,
        (Mainloop::kWarpsPerTile + summing * H::kSpareWarps) * params.scheduler.blocks_per_split());
    for (arch::Mbarrier& delivered : control.reduction) delivered.init(1);
    if (Mainloop::kPingPong || Mainloop::kTakesTurns) {
      control.turns.init(arch::kWarpgroupWarps);
      control.next_cursor[0] = {};
      for (int& taken : control.turns_taken) taken = 0;
    }
    control.mailbox.init(cluster_size);
    arch::Mbarrier::fence_init();
  }
  if (warp == H::kConsumerWarps && arch::elect_one()) {
    Mainloop::LoaderA::prefetch_maps(params.operands[0].a);
    Mainloop::LoaderB::prefetch_maps(params.operands[0].b);
  }
  // Each role waits in its own branch, so the producer's set-up overlaps that of the barriers.
  const auto wait_for_barriers = [=] {
    arch::block_sync();
    if (cluster_size > 1) arch::cluster_sync_relaxed();
  };

  // A lone consumer has all the registers it can address without taking the producer's.
  constexpr bool kMoveRegisters = Mainloop::kConsumers > 1;
  constexpr int kProducerRegisters =
      H::Scheduler::kWantsRegisters && !Mainloop::kPingPong ? 56 : Mainloop::kProducerRegisters;
  constexpr int kConsumerRegisters = (504 - kProducerRegisters) / Mainloop::kConsumers / 8 * 8;
  if (warp >= H::kConsumerWarps) {
    if constexpr (kMoveRegisters) arch::shrink_registers<kProducerRegisters>();
    // Otherwise each step would find the block's shared window again, in a slow special register.
    const HopperProducer<H> producer(params, arch::uniform_shared(memory));
    wait_for_barriers();
    producer.run(warp - H::kConsumerWarps);
  } else {
    wait_for_barriers();
    if constexpr (kMoveRegisters) arch::grow_registers<kConsumerRegisters>();
    HopperConsumer<H>(params, memory, warp).run();
  }
}

template <class H>
constexpr Kernel hopper_kernel(const char* name) {
  return {name,
          [](int cluster_size) {
            return prepare(hopper<H>, H::kThreads, H::kSharedLimit, cluster_size);
          },
          [](const Arguments& args, const Schedule& schedule, int resident_clusters,
             cudaStream_t stream) {
            const typename H::Params params(args, schedule);
            const int units = params.scheduler.units, size = params.scheduler.cluster_size();
            // A cluster that splits K takes one unit, or the next's sums could overwrite its own.
            const int clusters =
                schedule.cluster_splits > 1 ? units : smaller(units, resident_clusters);
            launch(hopper<H>, params,
                   {clusters * size, H::kThreads, params.shared_bytes(), size, true}, stream);
          },
          H::Epilogue::kReductionSpan, H::Reduction::kWorkspaceBytes};
}

}  // namespace torchlass::gemm
