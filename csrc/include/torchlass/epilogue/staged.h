// The epilogue that passes 16-bit results through shared memory, to write whole lines.
//
// Each warp works alone on a ring of slots, so nothing here waits for another warp. The functor's
// results go to a slot, which leaves by TMA or by tile iterators while the next one is computed.
#pragma once

#include "torchlass/epilogue/staged_looped.h"
#include "torchlass/epilogue/staged_unrolled.h"

namespace torchlass::epilogue {

template <class Traits>
class StagedEpilogue {
  using OutputOp = typename Traits::OutputOp;
  using Map = typename Traits::Map;
  using LanePlace = typename Traits::LanePlace;
  static_assert(Traits::kSlots >= 2 && (Traits::kUseTma || !Traits::kTransposed));

 public:
  using Accumulators = typename Traits::Accumulators;
  using Params = StagedParams<Traits>;

  // Sources that come by TMA need `barriers`, which has a set for each warp.
  TORCHLASS_DEVICE StagedEpilogue(const Params& params, char* shared, int warp,
                                  SourceBarriers* barriers = nullptr)
      : params_(params), ring_(params, shared, warp, barriers) {}

  // Touches no global memory, so it may run beside the previous kernel.
  TORCHLASS_DEVICE void set_up() const {
    TORCHLASS_UNROLL
    for (int o = 0; o < OutputOp::kOutputs; ++o) {
      if (threadIdx.x == 0 && params_.by_tma && ring_.is_wanted(o))
        arch::prefetch_tensor_map(params_.map[o]);
    }
    if (has_source_ring() && arch::elect_one()) ring_.sources().init();
    __syncwarp();
  }

  // With TMA, each tile calls this once, as early as it is sure to run the epilogue.
  TORCHLASS_DEVICE void request_sources(int batch, Coord origin) {
    if (!has_source_ring()) return;
    ring_.forget_addresses();
    if (arch::elect_one()) {
      TORCHLASS_UNROLL
      for (int i = 0; i < Traits::kSourceSlots; ++i) ring_.sources().request(i, batch, origin);
    }
    __syncwarp();
  }

  TORCHLASS_DEVICE void prefetch_vectors(Coord origin) const {
    if (params_.has_inputs) params_.functor.prefetch_vectors(origin, arch::lane_index());
  }

  TORCHLASS_DEVICE void prefetch_sources(int batch, Coord origin) const {
    TORCHLASS_UNROLL
    for (int i = 0; i < OutputOp::kSources; ++i) {
      TORCHLASS_NO_UNROLL
      for (int j = 0; params_.source[i].ref && j < Traits::kIterations; ++j) {
        tile::prefetch_rows<typename Traits::Tile>(
            params_.source[i], batch, Traits::subtile_origin(origin, j), arch::lane_index());
      }
    }
  }

  TORCHLASS_DEVICE void operator()(Accumulators& d, int batch, Coord origin) {
    if constexpr (Traits::kUseTma) {
      if (params_.unrolled) return store_strips(d, batch, origin);
    }
    ring_.forget_addresses();
    ring_.forget_sources();
    LoopedStaging<Traits>(ring_, batch, origin).run(d);
  }

  // A finished tile, rounded and held in half as many registers, that has yet to be stored. When
  // all SMs end a tile together, their stores outrun the memory system. With a backlog the next
  // main loop starts at once, and the stores trickle out beneath it.
  struct Backlog {
    Array<Array<arch::Matrices<Traits::kMatrices>, Traits::kBlocks>, Traits::kIterations> subtiles;
    Coord origin;
    int batch, left = 0;
  };

  TORCHLASS_DEVICE bool can_defer() const { return params_.by_tma && !params_.has_sources; }

  TORCHLASS_DEVICE Backlog defer(const Accumulators& d, int batch, Coord origin) const {
    static_assert(OutputOp::kOutputs == 1 && Map::kStrips == 1);
    Backlog backlog{.origin = origin, .batch = batch, .left = Traits::kIterations};
    const int lane = arch::lane_index();
    with_inputs<false>(origin, [&]<bool>(auto function, const auto& vectors) {
      TORCHLASS_UNROLL
      for (int i = 0; i < Traits::kIterations; ++i) {
        const auto run = warp::select_runs<typename SubtileFunctor<Traits>::Run>(d, i);
        TORCHLASS_UNROLL
        for (int block = 0; block < Traits::kBlocks; ++block)
          backlog.subtiles[i][block] =
              params_.functor.apply(function, run, vectors, i, block, lane, {})[0];
      }
    });
    return backlog;
  }

  TORCHLASS_DEVICE void store_next(Backlog& backlog) {
    const int next = Traits::kIterations - backlog.left--;
    const LanePlace place(arch::lane_index());
    ring_.template wait_for_stores<Traits::kSlots - 1>();
    TORCHLASS_UNROLL
    for (int i = 0; i < Traits::kIterations; ++i) {
      if (i != next) continue;
      TORCHLASS_UNROLL
      for (int block = 0; block < Traits::kBlocks; ++block)
        ring_.stage(backlog.subtiles[i][block], ring_.slot(0), 0, block, place);
    }
    ring_.with_fence([&] {
      ring_.start_store(ring_.slot(0), backlog.batch, Traits::subtile_origin(backlog.origin, next));
    });
    ring_.advance(1);
  }

  // Shared memory must outlive the stores that read it.
  TORCHLASS_DEVICE void finish() const { ring_.template wait_for_stores<0>(); }

 private:
  TORCHLASS_DEVICE bool has_source_ring() const {
    return (OutputOp::kCheap || Params::kUsualWithSources) && params_.sources_by_tma;
  }

  // Strips share one copy of the code, since a whole tile's would overflow the instruction cache.
  TORCHLASS_DEVICE void store_strips(Accumulators& d, int batch, Coord origin) {
    TORCHLASS_NO_UNROLL
    for (int strip = 1;; ++strip, origin.row += Map::kStripDelta) {
      const bool is_last = strip == Map::kStrips;
      ring_.forget_addresses();
      with_inputs(origin, [&]<bool kWithSources>(auto function, const auto& vectors) {
        // Inference on the largest tiles gets a copy with the first output alone.
        if constexpr (Traits::kFewRegisters && !kWithSources && OutputOp::kOutputs > 1) {
          if (!ring_.is_wanted(1) && !ring_.is_wanted(OutputOp::kOutputs - 1))
            return store_strip<false, 1>(ring_, function, vectors, d, batch, origin, is_last);
        }
        store_strip<kWithSources, OutputOp::kOutputs>(ring_, function, vectors, d, batch, origin,
                                                      is_last);
      });
      if (is_last) return;
      TORCHLASS_UNROLL
      for (int i = 0; i < d.kSize; ++i) {
        if (i % Map::Accumulators::kSize >= Map::kStripRegisters)
          d[i - Map::kStripRegisters] = d[i];
      }
    }
  }

  // Calls `body` with the functor and one strip's vectors, for the inputs that were given.
  template <bool kAllowSources = true, class Body>
  TORCHLASS_DEVICE void with_inputs(Coord origin, Body body) const {
    const auto run = [&]<bool kWithVectors, bool kWithSources>() {
      const auto vectors =
          params_.functor.template load_vectors<kWithVectors ? Map::kStripRegisters : 0>(
              origin.transposed_if(Traits::kTransposed), arch::lane_index());
      params_.functor.specialise(
          [&](auto function) { body.template operator()<kWithSources>(function, vectors); });
    };
    if constexpr (!OutputOp::kCheap) {
      run.template operator()<true, Params::kUsualWithSources>();
    } else if (kAllowSources && params_.has_sources) {
      run.template operator()<true, kAllowSources>();
    } else {
      params_.has_inputs ? run.template operator()<true, false>()
                         : run.template operator()<false, false>();
    }
  }

  const Params& params_;
  StagingRing<Traits> ring_;
};

}  // namespace torchlass::epilogue
