// The Hopper kernel (sm_90a): persistent, warp-specialised, TMA in and wgmma.
//
// One thread of the last warpgroup is the producer. It draws tiles and fills a ring of stages. The
// other warpgroups are consumers, under one of two policies:
//   cooperative  all share each tile and split its rows;
//   ping-pong    two take alternate tiles, so that one's epilogue hides under the other's main
//   loop.
//
// Barriers:
//   full[stage]   the producer's arrival plus the stage's bytes. A tile's first stage also carries
//                 its Assignment, so consumers need no scheduler. An empty one ends the kernel.
//   empty[stage]  one arrival per consuming warp, from every block that shares the loads.
//   turn          ping-pong only, a named barrier per consumer. It passes on the ring cursor.
#pragma once

#include "torchlass/epilogue/by_output_type.h"
#include "torchlass/epilogue/staged.h"
#include "torchlass/gemm/cluster_split.h"
#include "torchlass/gemm/launch.h"
#include "torchlass/gemm/pipeline.h"
#include "torchlass/gemm/work_queue.h"
#include "torchlass/tile/tma_loader.h"
#include "torchlass/warp/mma_tensor_op.h"

namespace torchlass::gemm {

// Config gives Element, OutputOp, Tile, kStages, kConsumers, kPingPong, kBlocksPerSm and kSwap.
// With kSwap the kernel computes the transpose, which puts the output's rows on wgmma's flexible
// side.
template <class Config>
struct HopperGemm {
  using Element = typename Config::Element;
  using OutputOp = typename Config::OutputOp;
  using Tile = typename Config::Tile;
  static constexpr int kStages = Config::kStages;
  static constexpr int kConsumers = Config::kConsumers;
  static constexpr bool kPingPong = Config::kPingPong;
  static constexpr bool kSwap = Config::kSwap;
  static_assert(!kPingPong || kConsumers == 2);

  static constexpr int kConsumerWarps = kConsumers * arch::kWarpgroupWarps;
  static constexpr int kThreads = (kConsumers + 1) * arch::kWarpgroupSize;
  static constexpr int kWarpsPerTile = kPingPong ? arch::kWarpgroupWarps : kConsumerWarps;

  // A lone consumer has all the registers it can address without taking the producer's.
  static constexpr bool kMoveRegisters = kConsumers > 1;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 152;
  static_assert(kProducerRegisters + kConsumers * kConsumerRegisters <= 504);

  using LoaderA = tile::TmaLoader<Element, Tile::kM, Tile::kK>;
  using LoaderB = tile::TmaLoader<Element, Tile::kN, Tile::kK>;
  using Policy =
      warp::MmaTensorOpPolicy<arch::Wgmma<Element, Tile::kN>, Shape<arch::kWarpgroupWarps, 1>>;
  using Mma = warp::MmaTensorOp<Shape<Tile::kM / kWarpsPerTile, Tile::kN, Tile::kK>, Policy>;
  using Map = typename Mma::Map;
  using Accumulators = typename Mma::Accumulators;
  using Cursor = RingCursor<kStages>;
  using Split = ClusterSplit<Accumulators, kConsumerWarps>;

  struct alignas(16) Assignment {
    Coord origin;
    int output_plane, steps;
  };

  struct Control {
    Assignment assignments[kStages];
    Pipeline<kStages> pipeline;
    WorkQueue::Mailbox mailbox;
    arch::Mbarrier delivered[kConsumerWarps];
    Cursor turn[2];
  };

  // An SM has 228 KB, and keeps 1 KB of it for each block.
  static constexpr int kSharedLimit = 228 * 1024 / Config::kBlocksPerSm - 1024;
  static constexpr int kStageBytes = LoaderA::kBytes + LoaderB::kBytes;
  static constexpr int kRingBytes = kStages * kStageBytes;
  using Staging = epilogue::StagedEpilogueTraits<Element, Map, OutputOp, kSwap, true,
                                                 (kSharedLimit - kRingBytes - sizeof(Control)) /
                                                     kConsumerWarps>;
  using FloatOutput = epilogue::DirectOutput<OutputOp, Element, epilogue::RoundToNearest<float>>;
  using Staged = epilogue::StagedEpilogue<Staging>;
  // Ping-pong hides its stores already, and a larger tile has no registers to spare.
  static constexpr bool kDefersStores =
      !kPingPong && kConsumers == 2 && OutputOp::kCheap && Accumulators::kSize <= 128;
  using Epilogue = epilogue::ByOutputType<
      Staged, epilogue::DirectEpilogueTensorOp<Map, FloatOutput, kSwap, kConsumerWarps>>;

  struct Shared {
    char ring[kRingBytes];
    char staging[kConsumerWarps * Staging::kWarpBytes];
    Control control;
  };
  static_assert(sizeof(Shared) <= kSharedLimit && kStageBytes % 1024 == 0);

  struct Params {
    TileScheduler scheduler;
    unsigned* tile_counter;
    int prefetch_a, prefetch_b, admit_next_steps;
    Divisor splits;
    typename LoaderA::Params a;
    typename LoaderB::Params b;
    typename Epilogue::Params epilogue;

    Params(const Arguments& args, const Schedule& schedule)
        : scheduler(args, schedule, {Tile::kM, Tile::kN}, Tile::kK, kSwap),
          tile_counter(schedule.tile_counter),
          prefetch_a((kSwap ? schedule.b : schedule.a).prefetch_steps),
          prefetch_b((kSwap ? schedule.a : schedule.b).prefetch_steps),
          admit_next_steps(schedule.admit_next_steps),
          splits(schedule.cluster_splits),
          a(lower<LoaderA>(kSwap ? args.b : args.a, kSwap ? schedule.b : schedule.a,
                           scheduler.cluster.col)),
          b(lower<LoaderB>(kSwap ? args.a : args.b, kSwap ? schedule.a : schedule.b,
                           scheduler.cluster.row)),
          epilogue(args.epilogue) {
      require(args.depth() > 0, "the Hopper kernel needs K > 0");
      require(schedule.cluster_splits == 1 ||
                  (!kPingPong && !tile_counter &&
                   Split::shared_bytes(schedule.cluster_splits) <= kRingBytes),
              "this kernel cannot sum that many parts of K in a cluster");
    }

    template <class Loader>
    static typename Loader::Params lower(const Operand& operand, Caching caching, int sharers) {
      return {operand.view.as<const Element>(), operand.major, sharers,
              caching.evict_first ? arch::CacheHint::kEvictFirst : arch::CacheHint::kNormal};
    }
  };

  static TORCHLASS_DEVICE void run(const Params& params, Shared& shared) {
    const TileScheduler& scheduler = params.scheduler;
    const int warp = arch::warp_index();
    const bool clustered = scheduler.cluster_size() > 1;

    if (warp == 0 && arch::elect_one()) {
      shared.control.pipeline.init(kWarpsPerTile * scheduler.blocks_per_split());
      for (arch::Mbarrier& delivered : shared.control.delivered) delivered.init(1);
      shared.control.mailbox.init(scheduler.cluster_size());
      arch::Mbarrier::fence_init();
    }
    if (warp == kConsumerWarps && arch::elect_one()) {
      LoaderA::prefetch_maps(params.a);
      LoaderB::prefetch_maps(params.b);
    }
    __syncthreads();
    if (clustered) arch::cluster_sync_relaxed();

    // A block must outlive the arrivals that its peers send it, so a cluster meets once more. With
    // a split, that meeting is the one inside the reduction.
    if (warp >= kConsumerWarps) {
      if constexpr (kMoveRegisters) arch::shrink_registers<kProducerRegisters>();
      if (warp == kConsumerWarps && arch::elect_one()) {
        with_layouts(params, [&]<class TileA, class TileB>(TileA, TileB) {
          produce<TileA, TileB>(params, shared);
        });
      }
      __syncwarp();
      if (clustered) arch::cluster_sync_relaxed();
    } else {
      if constexpr (kMoveRegisters) arch::grow_registers<kConsumerRegisters>();
      consume(params, shared, warp);
      if (clustered && scheduler.cluster_splits == 1) arch::cluster_sync_relaxed();
    }
  }

 private:
  // Only the two short K loops depend on the majors, so one kernel holds a copy for each.
  template <class Body>
  static TORCHLASS_DEVICE void with_layouts(const Params& params, Body body) {
    LoaderA::with_tile(params.a.major, [&](auto a) {
      LoaderB::with_tile(params.b.major, [&](auto b) { body(a, b); });
    });
  }

  template <class TileA, class TileB>
  static TORCHLASS_DEVICE void produce(const Params& params, Shared& shared) {
    const TileScheduler& scheduler = params.scheduler;
    Control& control = shared.control;
    const Seat seat = scheduler.seats[arch::cluster_rank()];
    WorkQueue queue(control.mailbox, params.tile_counter, scheduler.units,
                    scheduler.cluster_size());

    // A fixed first tile can be worked out, and prefetched, while the previous kernel ends.
    if (params.tile_counter) arch::wait_for_previous_kernel();
    bool first = true;
    Cursor cursor;
    for (int unit; (unit = queue.next()) < scheduler.units; first = false) {
      const WorkTile work = scheduler.work(unit, seat);
      const typename LoaderA::template Stream<TileA> a(params.a, seat.col, seat.sharing_a,
                                                       work.batch, work.origin.row);
      const typename LoaderB::template Stream<TileB> b(params.b, seat.row, seat.sharing_b,
                                                       work.batch, work.origin.col);
      if (first) {
        const int steps = smaller(work.steps, larger(params.prefetch_a, params.prefetch_b));
        TORCHLASS_NO_UNROLL
        for (int step = 0; step < steps; ++step) {
          const int k = (work.first_step + step) * Tile::kK;
          if (step < params.prefetch_a) a.prefetch(k);
          if (step < params.prefetch_b) b.prefetch(k);
        }
        arch::wait_for_previous_kernel();
      }
      const int admit_at =
          params.admit_next_steps ? larger(work.steps - params.admit_next_steps, 0) : 0;

      TORCHLASS_NO_UNROLL
      for (int step = 0; step < work.steps; ++step, ++cursor) {
        control.pipeline.wait_empty(cursor);
        if (step == 0)
          control.assignments[cursor.stage] = {work.origin, work.output_plane, work.steps};
        arch::Mbarrier& full = control.pipeline.full[cursor.stage];
        char* stage = shared.ring + cursor.stage * kStageBytes;
        const int k = (work.first_step + step) * Tile::kK;
        full.arrive_expecting(a.bytes() + b.bytes());
        a.load(stage, full, k);
        b.load(stage + LoaderA::kBytes, full, k);
        if (step == admit_at) arch::admit_next_kernel();
      }
    }
    control.pipeline.wait_empty(cursor);
    control.assignments[cursor.stage].steps = 0;
    control.pipeline.full[cursor.stage].arrive_expecting(0);
  }

  static TORCHLASS_DEVICE void consume(const Params& params, Shared& shared, int warp) {
    const TileScheduler& scheduler = params.scheduler;
    Control& control = shared.control;
    const int consumer = warp / arch::kWarpgroupWarps;
    const int first_row = kPingPong ? 0 : consumer * (Tile::kM / kConsumers);
    const Coord warp_offset{first_row + warp % arch::kWarpgroupWarps * Map::kStripRows, 0};
    // Lane i tells the i-th block that shares these loads when the warp is done with a stage.
    const int lane = threadIdx.x % kWarpSize, sharers = scheduler.blocks_per_split();
    const int release_to =
        lane < sharers ? scheduler.seats[arch::cluster_rank()].split * sharers + lane : -1;
    Epilogue epilogue(params.epilogue, shared.staging, warp);
    Staged& staged = epilogue.narrow();
    typename Staged::Backlog backlog;
    const auto flush_backlog = [&] {
      TORCHLASS_NO_UNROLL
      while (kDefersStores && backlog.left > 0) staged.store_next(backlog);
    };
    Accumulators d;
    Cursor cursor;

    if (threadIdx.x == 0) staged.prefetch_tensor_maps();
    arch::wait_for_previous_kernel();
    for (bool my_turn = !kPingPong || consumer == 0;; my_turn = !kPingPong) {
      if (!my_turn) {
        arch::named_barrier_sync(kFirstTurnBarrier + consumer, 2 * arch::kWarpgroupSize);
        cursor = {arch::uniform(control.turn[consumer].stage),
                  arch::uniform(control.turn[consumer].phase)};
        if (cursor.stage == kFinished) break;
      }
      control.pipeline.wait_full(cursor);
      const Assignment work = control.assignments[cursor.stage];
      const int steps = arch::uniform(work.steps), plane = arch::uniform(work.output_plane);
      if (steps == 0) {
        pass_turn(control, consumer, {kFinished});
        break;
      }
      const Coord origin =
          Coord{arch::uniform(work.origin.row), arch::uniform(work.origin.col)} + warp_offset;
      staged.prefetch(plane, origin);

      with_layouts(params, [&]<class TileA, class TileB>(TileA, TileB) {
        const uint32_t ring = arch::shared_address(shared.ring);
        const uint32_t a = ring + TileA::offset(TileA::stored_at(first_row, 0)),
                       b = ring + LoaderA::kBytes;
        const auto release = [&](int stage) {
          if (release_to >= 0) control.pipeline.empty[stage].arrive_in_block(release_to);
        };
        // One group of wgmmas stays in flight, so each step frees the stage before its own.
        int previous = 0, step = 0;
        TORCHLASS_NO_UNROLL
        do {
          control.pipeline.wait_full(cursor);
          const int offset = cursor.stage * kStageBytes;
          Mma::template multiply_async<TileA, TileB>(d, a + offset, b + offset, step > 0);
          arch::wgmma_wait<1>();
          if (step > 0) release(previous);
          previous = cursor.stage;
          if (kDefersStores && backlog.left > 0 && step % 2 == 0) staged.store_next(backlog);
          ++cursor;
        } while (++step < steps);
        pass_turn(control, consumer, cursor);
        arch::wgmma_wait<0>();
        arch::pin_registers(d);
        release(previous);
      });

      if constexpr (!kPingPong) {
        if (scheduler.cluster_splits > 1 &&
            !Split::reduce(d, shared.ring, control.delivered[warp], scheduler, params.splits, warp))
          break;
      }
      if constexpr (kDefersStores) {
        flush_backlog();
        if (staged.can_defer()) {
          backlog = staged.defer(d, plane, origin);
          continue;
        }
      }
      epilogue(d, plane, origin);
      backlog = {};  // Tells the compiler that those registers were free.
    }
    flush_backlog();
    staged.finish();
  }

  // Barrier 0 is __syncthreads.
  static constexpr int kFirstTurnBarrier = 1;
  static constexpr int kFinished = -1;

  static TORCHLASS_DEVICE void pass_turn(Control& control, int consumer, Cursor cursor) {
    if constexpr (kPingPong) {
      if (threadIdx.x % arch::kWarpgroupSize == 0) control.turn[1 - consumer] = cursor;
      arch::named_barrier_arrive(kFirstTurnBarrier + 1 - consumer, 2 * arch::kWarpgroupSize);
    }
  }
};

template <class Config>
__global__ void __launch_bounds__(HopperGemm<Config>::kThreads, Config::kBlocksPerSm)
    hopper(const __grid_constant__ typename HopperGemm<Config>::Params params) {
  extern __shared__ __align__(1024) char shared[];
  HopperGemm<Config>::run(params, *reinterpret_cast<typename HopperGemm<Config>::Shared*>(shared));
}

template <class Config>
constexpr Kernel hopper_kernel(const char* name) {
  using Gemm = HopperGemm<Config>;
  constexpr int kSharedBytes = sizeof(typename Gemm::Shared);
  return {name,
          [](int cluster_size) {
            return prepare(hopper<Config>, Gemm::kThreads, kSharedBytes, cluster_size);
          },
          [](const Arguments& args, const Schedule& schedule, int resident_clusters,
             cudaStream_t stream) {
            const typename Gemm::Params params(args, schedule);
            const int units = params.scheduler.units, size = params.scheduler.cluster_size();
            // A split overwrites the ring, so such a cluster does one unit only.
            const int clusters =
                schedule.cluster_splits > 1 ? units : smaller(units, resident_clusters);
            launch(hopper<Config>, params,
                   {clusters * size, Gemm::kThreads, kSharedBytes, size, true}, stream);
          }};
}

}  // namespace torchlass::gemm
