// The Hopper kernel's Epilogue policy: what lasts from one tile of a warp to its next.
#pragma once

#include "torchlass/epilogue/direct.h"
#include "torchlass/epilogue/staged.h"
#include "torchlass/epilogue/target.h"

namespace torchlass::epilogue {

// Config gives Op, FloatOp (for `float_output`, or void), Window, kSwap, kSubtileCols, kTransport,
// kPaths and kDefersStores.
template <class Config, class Map>
class Persistent {
  using Op = typename Config::Op;
  using Traits = StagedEpilogueTraits<Op, Map, Config::kSubtileCols, Config::kSwap,
                                      Config::kTransport, typename Config::Window>;
  using Staged = StagedEpilogue<Traits, Config::kPaths>;
  static constexpr bool kHasFloatOp = !std::is_void_v<typename Config::FloatOp>;
  using Direct =
      DirectEpilogueTensorOp<std::conditional_t<kHasFloatOp, typename Config::FloatOp, Op>, Map,
                             Config::kSwap>;

 public:
  using Accumulators = typename Staged::Accumulators;
  using Barriers = SourceBarriers;
  static constexpr bool kWantsRegisters = !Op::Functor::kCheap;
  static constexpr Coord kReductionSpan = Reducer<Op, Map, Config::kSwap>::kSpan;

  // With a float32 output `staged` is empty, so it has nothing to prefetch or defer.
  struct Params {
    typename Staged::Params staged;
    Array<typename Direct::Params, kHasFloatOp> direct;
    bool is_direct;

    Params() = default;
    Params(const Arguments& args, StagingSlots slots, int warp_budget)
        : is_direct(kHasFloatOp && args.float_output) {
      if (is_direct) {
        direct[0] = typename Direct::Params(args);
      } else {
        staged = {args, slots, warp_budget};
      }
    }
    int warp_bytes() const { return staged.warp_bytes; }
    // TMA and iterators keep different account of the sources' slots.
    bool shares_slots_with(const Params& other) const {
      const auto &a = staged, &b = other.staged;
      return a.sources_offset == b.sources_offset && a.warp_bytes == b.warp_bytes &&
             a.in.by_tma == b.in.by_tma;
    }
  };

  // It touches no global memory, so it may run beside the previous kernel. `segments` has the
  // Params of each output, and `barriers` a set for each warp.
  TORCHLASS_DEVICE Persistent(const Params* segments, char* shared, Barriers* barriers, int warp)
      : segments_(segments), shared_(shared), barriers_(barriers), warp_(warp) {
    const auto& first = segments[0].staged;
    TORCHLASS_UNROLL
    for (int i = 0; i < Traits::kStores; ++i) {
      if (threadIdx.x == 0 && first.out.by_tma && first.out.refs[i])
        arch::prefetch_tensor_map(first.out.maps[i]);
    }
    if (first.has_sources && arch::elect_one()) {
      TORCHLASS_UNROLL
      for (int slot = 0; slot < kMaxSlots; ++slot) barriers[warp][slot].init(1);
      arch::Mbarrier::fence_init();
      arch::fence_async_proxy();
    }
    __syncwarp();
  }

  TORCHLASS_DEVICE void prefetch(Target to, bool sources_too) const {
    const Staged driver = staged(to);
    driver.prefetch_vectors(to.batch, to.origin);
    if (sources_too) driver.prefetch_sources(to.batch, to.origin);
  }

  TORCHLASS_DEVICE void request_sources(Target to) const {
    if (Traits::kSources > 0 && segments_[to.segment].staged.has_sources)
      staged(to).request_sources(to.batch, to.origin);
  }

  TORCHLASS_DEVICE void after_step(int step) {
    if (Config::kDefersStores && backlog_.left > 0 && step % 2 == 1) store_next();
  }

  // `may_defer`: another tile's main loop is likely to follow.
  TORCHLASS_DEVICE void run(Accumulators& d, Target to, bool may_defer) {
    if constexpr (Config::kDefersStores) {
      flush();
      if (may_defer && staged(to).compute_all(backlog_.results, d, to.batch, to.origin)) {
        backlog_.to = to, backlog_.left = Traits::kSubtiles;
        return;
      }
    }
    if (kHasFloatOp && segments_[to.segment].is_direct) {
      Direct(segments_[to.segment].direct[0], nullptr, 0).run_alone(d, to.batch, to.origin);
    } else {
      Staged driver = staged(to);
      driver.run(d, to.batch, to.origin);
      now_ = driver.positions();
    }
    // Tells the compiler that these registers were free.
    backlog_ = {};
  }

  // Frees the registers that deferred stores hold.
  TORCHLASS_DEVICE void drain() {
    flush();
    backlog_ = {};
  }

  // Shared memory must outlive the stores that read it.
  TORCHLASS_DEVICE void finish() {
    flush();
    arch::tma_store_wait(0);
    __syncwarp();
  }

 private:
  // A finished tile, rounded and held in half as many registers. When all SMs end a tile together,
  // their stores outrun the memory system. With a backlog the next main loop starts at once, and
  // the stores trickle out beneath it.
  struct Backlog {
    Array<typename Staged::template Results<>, Traits::kSubtiles> results;
    Target to;
    int left = 0;
  };

  TORCHLASS_DEVICE Staged staged(Target to) const {
    // Otherwise the compiler keeps addresses through the main loop, and spills.
    const int warp = Staged::Accumulators::kSize > 128 ? arch::warp_index() : warp_;
    return Staged(segments_[to.segment].staged, shared_, warp, barriers_[warp], now_);
  }

  TORCHLASS_DEVICE void store_next() {
    const Target to = backlog_.to;
    Staged driver = staged(to);
    driver.store_one(backlog_.results, Traits::kSubtiles - backlog_.left--, to.batch, to.origin);
    now_ = driver.positions();
  }

  TORCHLASS_DEVICE void flush() {
    TORCHLASS_NO_UNROLL
    while (Config::kDefersStores && backlog_.left > 0) store_next();
  }

  const Params* segments_;
  char* shared_;
  Barriers* barriers_;
  int warp_;
  RingPositions now_;
  Backlog backlog_{};
};

}  // namespace torchlass::epilogue
