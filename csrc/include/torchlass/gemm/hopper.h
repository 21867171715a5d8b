// The Hopper kernel (sm_90a): persistent, warp-specialised, TMA in and wgmma.
//
// One thread of the last warpgroup is the producer. It draws tiles and fills a ring of stages. That
// warpgroup's other warps sum an operand, if asked to. The other warpgroups are consumers:
//   cooperative  all share each tile and split its rows;
//   ping-pong    two take alternate tiles, so one's epilogue hides under the other's main loop.
//
// Barriers:
//   full[stage]   the producer's arrival plus the stage's bytes. A tile's first stage also carries
//                 its Assignment, so readers need no scheduler. An empty one ends the kernel.
//   empty[stage]  one arrival per reading warp, from every block that shares the loads.
//   turn          ping-pong only, a named barrier per consumer. It passes on the ring cursor.
//   issued        float32 only, one per consumer. Its wgmmas are under way, so the other's may
//   follow.
#pragma once

#include "torchlass/gemm/hopper_traits.h"
#include "torchlass/gemm/launch.h"

namespace torchlass::gemm {

template <class T>
class HopperGemm {
  using Tile = typename T::Tile;
  using Cursor = typename T::Cursor;
  using Assignment = typename T::Assignment;
  using LoaderA = typename T::LoaderA;
  using LoaderB = typename T::LoaderB;

 public:
  TORCHLASS_DEVICE HopperGemm(const typename T::Params& params, typename T::Shared& shared)
      : params_(params), scheduler_(params.scheduler), shared_(shared), control_(shared.control) {}

  TORCHLASS_DEVICE void run() const {
    const int warp = arch::warp_index();
    const bool clustered = scheduler_.cluster_size() > 1;
    const bool summing = T::kSumsOperand && params_.sums.destination;

    if (warp == 0 && arch::elect_one()) {
      control_.pipeline.init((T::kWarpsPerTile + summing * T::kSummingWarps) *
                             scheduler_.blocks_per_split());
      for (arch::Mbarrier& delivered : control_.delivered) delivered.init(1);
      if (T::kFloat) {
        for (arch::Mbarrier& issued : control_.issued) issued.init(arch::kWarpgroupWarps);
      }
      control_.mailbox.init(scheduler_.cluster_size());
      arch::Mbarrier::fence_init();
    }
    if (warp == T::kConsumerWarps && arch::elect_one()) {
      LoaderA::prefetch_maps(params_.a);
      LoaderB::prefetch_maps(params_.b);
    }
    __syncthreads();
    if (clustered) arch::cluster_sync_relaxed();

    if (warp >= T::kConsumerWarps) {
      if constexpr (T::kMoveRegisters) arch::shrink_registers<T::kProducerRegisters>();
      if (warp == T::kConsumerWarps) {
        if (arch::elect_one()) T::with_layouts(params_, [&](auto a, auto b) { produce(a, b); });
      } else if constexpr (T::kSumsOperand) {
        const int summer = warp - T::kConsumerWarps - 1;
        if (summing)
          params_.sums.of_b ? sum_operand<LoaderB>(LoaderA::kBytes, summer)
                            : sum_operand<LoaderA>(0, summer);
      }
      __syncwarp();
      // The meeting inside the reduction counts these threads too.
      if (scheduler_.cluster_splits > 1) arch::cluster_sync_relaxed();
    } else {
      if constexpr (T::kMoveRegisters) arch::grow_registers<T::kConsumerRegisters>();
      if constexpr (T::kFloat) {
        consume_floats(warp);
      } else {
        consume(warp);
      }
    }
  }

 private:
  template <class TileA, class TileB>
  TORCHLASS_DEVICE void produce(TileA, TileB) const {
    const Seat seat = scheduler_.seats[arch::cluster_rank()];
    WorkQueue queue(control_.mailbox, params_.tile_counter, scheduler_.units,
                    scheduler_.cluster_size());

    // A fixed first tile can be worked out, and prefetched, while the previous kernel ends.
    if (params_.tile_counter) arch::wait_for_previous_kernel();
    bool first = true;
    Cursor cursor;
    for (int unit; (unit = queue.next()) < scheduler_.units; first = false) {
      const WorkTile work = scheduler_.work(unit, seat);
      const typename LoaderA::template Stream<TileA> a(params_.a, seat.col, seat.sharing_a,
                                                       work.batch, work.origin.row);
      const typename LoaderB::template Stream<TileB> b(params_.b, seat.row, seat.sharing_b,
                                                       work.batch, work.origin.col);
      if (first) {
        const int steps = smaller(work.steps, larger(params_.prefetch_a, params_.prefetch_b));
        TORCHLASS_NO_UNROLL
        for (int step = 0; step < steps; ++step) {
          if (step < params_.prefetch_a) a.prefetch(work.first_step + step);
          if (step < params_.prefetch_b) b.prefetch(work.first_step + step);
        }
        arch::wait_for_previous_kernel();
      }

      const int steps = T::kProducts * work.steps;
      control_.pipeline.wait_empty(cursor);
      control_.assignments[cursor.stage] = {work.origin, work.output_plane, steps};
      const int admit_at =
          params_.admit_next_steps ? larger(steps - params_.admit_next_steps, 0) : 0;
      TORCHLASS_NO_UNROLL
      for (int step = 0; step < steps; ++step, ++cursor) {
        control_.pipeline.wait_empty(cursor);
        arch::Mbarrier& full = control_.pipeline.full[cursor.stage];
        const int product = T::kProducts > 1 && step >= work.steps;
        const int k_tile = work.first_step + step - product * work.steps;
        full.arrive_expecting(a.bytes() + b.bytes());
        a.load(stage(cursor), full, product, k_tile);
        b.load(stage(cursor) + LoaderA::kBytes, full, product, k_tile);
        if (step == admit_at) arch::admit_next_kernel();
      }
    }
    control_.pipeline.wait_empty(cursor);
    control_.assignments[cursor.stage].steps = 0;
    control_.pipeline.full[cursor.stage].arrive_expecting(0);

    // An arrival that finds its block gone is a fault, so wait for the last ones from the peers. A
    // relaxed cluster barrier would not do: it can overtake them.
    TORCHLASS_NO_UNROLL
    for (int i = 1; i < T::kStages && scheduler_.blocks_per_split() > 1; ++i) {
      ++cursor;
      control_.pipeline.wait_empty(cursor);
    }
    queue.close();
  }

  TORCHLASS_DEVICE void consume(int warp) const {
    const int first_row =
        T::kPingPong ? 0 : warp / arch::kWarpgroupWarps * (Tile::kM / T::kConsumers);
    typename T::Epilogue epilogue(params_.epilogue, shared_.staging, warp, control_.sources);
    typename T::Staged& staged = epilogue.narrow();
    typename T::Staged::Backlog backlog;
    const auto flush_backlog = [&] {
      TORCHLASS_NO_UNROLL
      while (T::kDefersStores && backlog.left > 0) staged.store_next(backlog);
    };
    typename T::Accumulators d;
    Cursor cursor;

    staged.set_up();
    arch::wait_for_previous_kernel();
    for (bool my_turn = !T::kPingPong || consumer() == 0;; my_turn = !T::kPingPong) {
      if (!my_turn) {
        cursor = wait_for_turn();
        if (cursor.stage == kFinished) break;
      }
      const Assignment work = wait_for_assignment(cursor);
      if (work.steps == 0) {
        pass_turn({kFinished});
        break;
      }
      const unsigned strip = T::kPingPong ? arch::warp_index() : warp;
      const Coord origin =
          work.origin +
          Coord{first_row + int(strip % arch::kWarpgroupWarps) * T::OutputMap::kStripRows, 0};
      staged.prefetch_vectors(origin);
      if (scheduler_.cluster_splits == 1) staged.request_sources(work.output_plane, origin);
      // Ping-pong can afford to wait for its sources, and L2 may not hold two tiles' worth.
      if (!T::kPingPong) staged.prefetch_sources(work.output_plane, origin);

      const int release_to = rank_to_release();
      T::with_layouts(params_, [&]<class TileA, class TileB>(TileA, TileB) {
        const uint32_t ring = arch::shared_address(shared_.ring);
        const uint32_t a = ring + TileA::offset(TileA::stored_at(first_row, 0)),
                       b = ring + LoaderA::kBytes;
        // One group of wgmmas stays in flight, so each step frees the stage before its own.
        int previous = 0, step = 0;
        TORCHLASS_NO_UNROLL
        do {
          control_.pipeline.wait_full(cursor);
          const int offset = cursor.stage * T::kStageBytes;
          T::Mma::template multiply_async<TileA, TileB>(d, a + offset, b + offset, step > 0);
          arch::wgmma_wait<1>();
          if (step > 0) release(previous, release_to);
          previous = cursor.stage;
          if (T::kDefersStores && backlog.left > 0 && step % 2 == 0) staged.store_next(backlog);
          ++cursor;
        } while (++step < work.steps);
        pass_turn(cursor);
        arch::wgmma_wait<0>();
        arch::pin_registers(d);
        release(previous, release_to);
      });

      if constexpr (T::kPingPong) {
        staged.prefetch_sources(work.output_plane, origin);
      } else if (scheduler_.cluster_splits > 1) {
        if (!sum_splits(d, warp)) break;
        staged.request_sources(work.output_plane, origin);
      }
      if constexpr (T::kDefersStores) {
        flush_backlog();
        if (staged.can_defer() && scheduler_.units > arch::cluster_count()) {
          backlog = staged.defer(d, work.output_plane, origin);
          continue;
        }
      }
      auto unstacked = warp::unstack_columns<typename T::Mma::Map, T::kStackedB>(d);
      epilogue(unstacked, work.output_plane, origin);
      // Tells the compiler that these registers were free. The next wgmma ignores the accumulators
      // but names them as inputs, which would otherwise leave a functor no room to interleave.
      backlog = {};
      if constexpr (T::kPingPong || !T::OutputOp::kCheap) d = {};
    }
    flush_backlog();
    staged.finish();
  }

  // A passes through registers, so each step waits for its own wgmmas. Two consumers take turns,
  // and one's reading, splitting and adding hide under the other's products.
  TORCHLASS_DEVICE void consume_floats(int warp) const {
    using Mma = typename T::Mma;
    using TileB = typename LoaderB::template Tile<Major::kK>;
    constexpr int kSourceLeadSteps = 4;
    const int row = warp * T::OutputMap::kStripRows, self = warp / arch::kWarpgroupWarps;
    // Not a named barrier, past which ptxas would sink the splitting into the turn.
    int parity = 1 - self;
    const auto take_turn = [&] {
      if (T::kConsumers > 1 && params_.prefetch_a >= 0) control_.issued[1 - self].wait(parity);
      parity ^= 1;
    };
    const auto end_turn = [&] {
      if (T::kConsumers > 1 && arch::elect_one()) control_.issued[self].arrive();
    };
    const typename T::Epilogue epilogue(params_.epilogue, shared_.staging, warp);
    Cursor cursor;

    arch::wait_for_previous_kernel();
    for (Assignment work; (work = wait_for_assignment(cursor)).steps > 0;) {
      const Coord origin = work.origin + Coord{row, 0};
      Array<typename Mma::Strip, Mma::Map::kStrips> strips{};
      LoaderA::with_tile(params_.a.major, [&]<class TileA>(TileA) {
        const int lane = arch::lane_index(), release_to = rank_to_release();
        int left = work.steps;
        TORCHLASS_NO_UNROLL
        do {
          if (left == kSourceLeadSteps) epilogue.prefetch_sources(work.output_plane, origin);
          control_.pipeline.wait_full(cursor);
          const uint32_t b = arch::shared_address(stage(cursor) + LoaderA::kBytes);
          TORCHLASS_UNROLL
          for (int i = 0; i < strips.kSize; ++i) {
            const auto a =
                Mma::template load<TileA>(stage(cursor), row + i * T::OutputTile::kM, lane);
            take_turn();
            Mma::template multiply<TileB>(strips[i], a, b, end_turn);
          }
          release(cursor.stage, release_to);
          ++cursor;
        } while (--left > 0);
      });

      typename T::Accumulators d;
      TORCHLASS_UNROLL
      for (int i = 0; i < d.kSize; ++i) d[i] = strips[i / strips[0].kSize][i % strips[0].kSize];
      if (!sum_splits(d, warp)) break;
      epilogue(warp::unstack_columns<typename Mma::Map, T::kStackedB>(d), work.output_plane,
               origin);
    }
  }

  // Returns whether this warp holds its tile's total.
  TORCHLASS_DEVICE bool sum_splits(typename T::Accumulators& d, int warp) const {
    return scheduler_.cluster_splits == 1 ||
           T::Split::reduce(d, shared_.ring, control_.delivered[warp], scheduler_, params_.splits,
                            warp);
  }

  template <class Loader>
  TORCHLASS_DEVICE void sum_operand(int offset_in_stage, int warp) const {
    using Summer = OperandSummer<typename T::Element, typename Loader::template Tile<Major::kMN>,
                                 T::kSummingWarps>;
    const int release_to = rank_to_release();
    arch::wait_for_previous_kernel();
    for (Cursor cursor;;) {
      const Assignment work = wait_for_assignment(cursor);
      if (work.steps == 0) return;
      Summer summer(params_.sums, work.origin, warp);
      TORCHLASS_NO_UNROLL
      for (int step = 0; step < work.steps; ++step, ++cursor) {
        control_.pipeline.wait_full(cursor);
        summer.add(stage(cursor) + offset_in_stage, arch::lane_index());
        // TMA must not refill the stage under these reads.
        arch::fence_async_proxy();
        __syncwarp();
        release(cursor.stage, release_to);
      }
      summer.store(work.output_plane * scheduler_.cluster_splits + own_split(), arch::lane_index());
    }
  }

  TORCHLASS_DEVICE char* stage(Cursor cursor) const {
    return shared_.ring + cursor.stage * T::kStageBytes;
  }

  TORCHLASS_DEVICE int own_split() const { return scheduler_.seats[arch::cluster_rank()].split; }

  TORCHLASS_DEVICE Assignment wait_for_assignment(Cursor cursor) const {
    control_.pipeline.wait_full(cursor);
    const Assignment work = control_.assignments[cursor.stage];
    return {{arch::uniform(work.origin.row), arch::uniform(work.origin.col)},
            arch::uniform(work.output_plane),
            arch::uniform(work.steps)};
  }

  // Lane i tells the i-th block that shares these loads when the warp is done with a stage.
  TORCHLASS_DEVICE int rank_to_release() const {
    const int lane = arch::lane_index(), sharers = scheduler_.blocks_per_split();
    return lane < sharers ? own_split() * sharers + lane : -1;
  }

  TORCHLASS_DEVICE void release(int stage, int rank) const {
    if (rank >= 0) control_.pipeline.empty[stage].arrive_in_block(rank);
  }

  // Barrier 0 is __syncthreads.
  static constexpr int kFirstTurnBarrier = 1, kTurnThreads = 2 * arch::kWarpgroupSize;
  static constexpr int kFinished = -1;

  // Asked afresh on each use, since the largest tiles have no register to keep it in.
  static TORCHLASS_DEVICE int consumer() {
    return arch::uniform(threadIdx.x / arch::kWarpgroupSize);
  }

  TORCHLASS_DEVICE Cursor wait_for_turn() const {
    const int self = consumer();
    arch::named_barrier_sync(kFirstTurnBarrier + self, kTurnThreads);
    return {arch::uniform(control_.turn[self].stage), arch::uniform(control_.turn[self].phase)};
  }

  TORCHLASS_DEVICE void pass_turn(Cursor cursor) const {
    if constexpr (T::kPingPong) {
      const int other = 1 - consumer();
      if (threadIdx.x % arch::kWarpgroupSize == 0) control_.turn[other] = cursor;
      arch::named_barrier_arrive(kFirstTurnBarrier + other, kTurnThreads);
    }
  }

  const typename T::Params& params_;
  const TileScheduler& scheduler_;
  typename T::Shared& shared_;
  typename T::Control& control_;
};

template <class Config>
__global__ void __launch_bounds__(HopperTraits<Config>::kThreads, Config::kBlocksPerSm)
    hopper(const __grid_constant__ typename HopperTraits<Config>::Params params) {
  using Traits = HopperTraits<Config>;
  extern __shared__ __align__(1024) char shared[];
  HopperGemm<Traits>(params, *reinterpret_cast<typename Traits::Shared*>(shared)).run();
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
