// The portable kernel (sm_80 and later): tile iterators in, and mma.sync or FMA.
//
// Each block computes one tile, and all its warps do the same work. They fill a ring of stages some
// steps ahead of the one that they multiply, and meet once in each step.
#pragma once

#include "torchlass/epilogue/one_tile.h"
#include "torchlass/gemm/dot.h"
#include "torchlass/gemm/policies.h"
#include "torchlass/gemm/thin.h"
#include "torchlass/launch/launch.h"
#include "torchlass/mainloop/float_multistage.h"
#include "torchlass/mainloop/multistage.h"

namespace torchlass::gemm {

// How operands reach the ring, and how warps multiply them. `mainloop::WarpGrid` has the constants.
template <class M>
concept PortableMainloopPolicy =
    std::constructible_from<typename M::Params, const Arguments&> &&
    requires(typename M::Accumulators& d, const typename M::Params& params,
             const scheduler::WorkTile& work, char* ring, int stages, mainloop::WarpPlace warp) {
      // Where each of a warp's sums lies in its tile.
      typename M::Map;
      requires 2 <= M::kMinStages&& M::kMinStages <= M::kMaxStages;
      // Adds the work's steps to `d`. When it returns, no warp needs the ring any more.
      M::multiply(d, params, work, ring, stages, warp);
    };

// What becomes of a warp's sums. It may use all of the block's shared memory.
template <class E>
concept PortableEpiloguePolicy =
    requires(typename E::Accumulators& d, const epilogue::Arguments& args,
             epilogue::StagingSlots slots, char* shared, int bytes, int warp, int batch, Coord at) {
      E::run(d, typename E::Params(args, slots, bytes), shared, warp, batch, at);
    };

// The schedulers are the Hopper kernel's, but for those that cut tiles.
template <PortableMainloopPolicy Mainloop_, SchedulerPolicy Scheduler_,
          PortableEpiloguePolicy Epilogue_>
struct Portable {
  using Mainloop = Mainloop_;
  using Scheduler = Scheduler_;
  using Epilogue = Epilogue_;
  static_assert(!Scheduler::kCutsTiles);

  struct Params {
    Scheduler scheduler;
    int stages;
    // One of each for every segment along N or M.
    Array<typename Mainloop::Params, Scheduler::kSegments> operands;
    Array<typename Epilogue::Params, Scheduler::kSegments> epilogue;

    Params(const Arguments& args, const Schedule& schedule)
        : scheduler(args, schedule, {Mainloop::Tile::kM, Mainloop::Tile::kN}, Mainloop::Tile::kK,
                    false),
          stages(larger(schedule.stages, Mainloop::kMinStages)) {
      require(stages <= Mainloop::kMaxStages, "this kernel cannot have that many stages");
      int i = 0;
      for (const Arguments* segment = &args; segment; segment = segment->beside, ++i) {
        operands[i] = typename Mainloop::Params(Scheduler::for_loaders(*segment));
        epilogue[i] = typename Epilogue::Params(segment->epilogue, schedule.slots, shared_bytes());
      }
    }

    int shared_bytes() const { return stages * Mainloop::kStageBytes; }
  };
};

// `P` is a Portable<Mainloop, Scheduler, Epilogue>.
template <class P>
__global__ void __launch_bounds__(P::Mainloop::kThreads, P::Mainloop::kBlocksPerSm)
    portable(const __grid_constant__ typename P::Params params) {
  using Mainloop = typename P::Mainloop;
  extern __shared__ __align__(1024) char ring[];
  const auto& scheduler = params.scheduler;
  arch::wait_for_previous_kernel();
  if (!Mainloop::kAdmitsLate) arch::admit_next_kernel();

  // If only the device knows how many tiles there are, the grid has a block for each that may be.
  typename P::Scheduler::Progress progress{};
  if (scheduler.is_skipped() || !scheduler.reach(blockIdx.x, progress)) return;
  const scheduler::WorkTile work = scheduler.work(blockIdx.x, {}, progress);
  const int segment = scheduler.segment_of(work.output_plane);
  const mainloop::WarpPlace warp = Mainloop::own_place();

  typename Mainloop::Accumulators d{};
  Mainloop::multiply(d, params.operands[segment], work, ring, params.stages, warp);
  if (Mainloop::kAdmitsLate) arch::admit_next_kernel();
  const Coord origin = work.origin + warp.origin;
  Mainloop::mend(d, params.operands[segment], scheduler, work.output_plane, origin);
  P::Epilogue::run(d, params.epilogue[segment], ring, warp.index,
                   scheduler.batch_of(work.output_plane), origin);
}

template <class Params>
void launch_block_per_tile(void (*kernel)(Params), const Params& params, int threads,
                           int shared_bytes, const Schedule& schedule, cudaStream_t stream) {
  require(params.scheduler.cluster_size() == 1, "the portable kernel has no clusters");
  launch(kernel, params, {params.scheduler.units, threads, shared_bytes, 1, schedule.start_early},
         stream);
}

// The most shared memory that a block may have on the current device.
inline int shared_limit() {
  int device = 0, bytes = 0;
  check_cuda(cudaGetDevice(&device), "finding the device");
  check_cuda(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
             "measuring shared memory");
  return bytes;
}

template <class P>
  requires requires { typename P::Mainloop; }
constexpr Kernel portable_kernel(const char* name) {
  using Mainloop = typename P::Mainloop;
  return {name,
          [](int) {
            const int most = smaller(Mainloop::kMaxStages * Mainloop::kStageBytes, shared_limit());
            return prepare(portable<P>, Mainloop::kThreads, most, 1);
          },
          [](const Arguments& args, const Schedule& schedule, int, cudaStream_t stream) {
            const typename P::Params params(args, schedule);
            launch_block_per_tile(portable<P>, params, Mainloop::kThreads, params.shared_bytes(),
                                  schedule, stream);
          },
          P::Epilogue::kReductionSpan};
}

// A Config alone describes a plain GEMM. One with no stages is for a few rows.
template <class Config>
constexpr Kernel portable_kernel(const char* name) {
  constexpr bool kIsFloat = sizeof(typename Config::ElementA) == 4;
  if constexpr (Config::kStages > 0) {
    using Mainloop = std::conditional_t<kIsFloat, mainloop::FloatMultistage<Config>,
                                        mainloop::Multistage<Config>>;
    using Epilogue = epilogue::OneTile<Config, typename Mainloop::Map>;
    return portable_kernel<Portable<Mainloop, scheduler::Dense, Epilogue>>(name);
  } else {
    using Weights = std::conditional_t<kIsFloat, DotWeights<Config>, ThinWeights<Config>>;
    return {name, [](int) { return prepare(few_rows<Weights>, Weights::kThreads, 0, 1); },
            [](const Arguments& args, const Schedule& schedule, int, cudaStream_t stream) {
              launch_block_per_tile(few_rows<Weights>, typename Weights::Params(args, schedule),
                                    Weights::kThreads, 0, schedule, stream);
            }};
  }
}

}  // namespace torchlass::gemm
