// The epilogue that passes 16-bit results through shared memory, to write whole lines.
//
// Each warp works alone on a ring of slots, so nothing here waits for another warp. The functor's
// results go to a slot, which leaves by TMA or by tile iterators while the next one is computed.
#pragma once

#include "torchlass/epilogue/staged_params.h"
#include "torchlass/tile/realigning_store.h"
#include "torchlass/warp/policy.h"

namespace torchlass::epilogue {

template <class Traits>
class StagedEpilogue {
  using Element = typename Traits::Element;
  using OutputOp = typename Traits::OutputOp;
  using Map = typename Traits::Map;
  using Layout = typename Traits::Layout;
  using Run = typename SubtileFunctor<Traits>::Run;
  using LanePlace = typename Traits::LanePlace;
  using Matrices = arch::Matrices<Traits::kMatrices>;
  static constexpr int kSlots = Traits::kSlots;
  static constexpr bool kTransposed = Traits::kTransposed;
  static_assert(kSlots >= 2 && (Traits::kUseTma || !kTransposed));

 public:
  using Accumulators = typename Traits::Accumulators;

  using Params = StagedParams<Traits>;

  // Sources that come by TMA need `barriers`, which has a set for each warp.
  TORCHLASS_DEVICE StagedEpilogue(const Params& params, char* shared, int warp,
                                  SourceBarriers* barriers = nullptr)
      : params_(params), shared_(shared), barriers_(barriers), warp_(warp) {}

  // Touches no global memory, so it may run beside the previous kernel.
  TORCHLASS_DEVICE void set_up() const {
    TORCHLASS_UNROLL
    for (int o = 0; o < OutputOp::kOutputs; ++o) {
      if (threadIdx.x == 0 && params_.by_tma && params_.destination[o].ref)
        arch::prefetch_tensor_map(params_.map[o]);
    }
    if (has_source_ring() && arch::elect_one()) source_ring().init();
    __syncwarp();
  }

  // With TMA, each tile calls this once, as early as it is sure to run the epilogue.
  TORCHLASS_DEVICE void request_sources(int batch, Coord origin) {
    if (!has_source_ring()) return;
    forget_addresses();
    if (arch::elect_one()) {
      TORCHLASS_UNROLL
      for (int i = 0; i < Traits::kSourceSlots; ++i) source_ring().request(i, batch, origin);
    }
    __syncwarp();
  }

  TORCHLASS_DEVICE void prefetch_vectors(Coord origin) const {
    if (params_.has_inputs) params_.functor.prefetch_vectors(origin, arch::lane_index());
  }

  TORCHLASS_DEVICE void prefetch_sources(int batch, Coord origin) const {
    const int lane = arch::lane_index();
    TORCHLASS_UNROLL
    for (int i = 0; i < OutputOp::kSources; ++i) {
      const auto& source = params_.source[i];
      if (!source.ref) continue;
      TORCHLASS_NO_UNROLL
      for (int iteration = 0; iteration < Traits::kIterations; ++iteration) {
        tile::prefetch_rows<typename Traits::Tile>(source, batch,
                                                   Traits::subtile_origin(origin, iteration), lane);
      }
    }
  }

  TORCHLASS_DEVICE void operator()(const Accumulators& d, int batch, Coord origin) {
    forget_addresses();
    if (!Traits::kUseTma || !params_.unrolled) {
      run_looped(d, batch, origin);
      advance(Traits::kIterations);
    } else if constexpr (Traits::kUseTma) {
      with_unrolled_inputs(origin, [&]<bool kWithSources>(auto function, const auto& vectors) {
        run_unrolled<kWithSources>(function, vectors, d, batch, origin);
      });
    }
  }

  // A finished tile, rounded and held in half as many registers, that has yet to be stored. When
  // all SMs end a tile together, their stores outrun the memory system. With a backlog the next
  // main loop starts at once, and the stores trickle out beneath it.
  struct Backlog {
    Array<Array<Matrices, Traits::kBlocks>, Traits::kIterations> subtiles;
    Coord origin;
    int batch, left = 0;
  };

  TORCHLASS_DEVICE bool can_defer() const { return params_.by_tma && !params_.has_sources; }

  TORCHLASS_DEVICE Backlog defer(const Accumulators& d, int batch, Coord origin) const {
    static_assert(OutputOp::kOutputs == 1);
    Backlog backlog{.origin = origin, .batch = batch, .left = Traits::kIterations};
    const LanePlace place(arch::lane_index());
    with_unrolled_inputs<false>(origin, [&]<bool>(auto function, const auto& vectors) {
      TORCHLASS_UNROLL
      for (int i = 0; i < Traits::kIterations; ++i) {
        params_.functor.template apply<false>(
            function, warp::select_runs<Run>(d, i), vectors, i, nullptr, place,
            [&](int, int block, const Matrices& pairs) { backlog.subtiles[i][block] = pairs; });
      }
    });
    return backlog;
  }

  TORCHLASS_DEVICE void store_next(Backlog& backlog) {
    const int next = Traits::kIterations - backlog.left--;
    const LanePlace place(arch::lane_index());
    wait_for_stores<kSlots - 1>();
    TORCHLASS_UNROLL
    for (int i = 0; i < Traits::kIterations; ++i) {
      if (i != next) continue;
      TORCHLASS_UNROLL
      for (int block = 0; block < Traits::kBlocks; ++block) {
        stage_if_wanted(backlog.subtiles[i][block], slot(0), 0, block, place);
      }
    }
    store_by_tma(slot(0), backlog.batch, Traits::subtile_origin(backlog.origin, next));
    advance(1);
  }

  // Shared memory must outlive the stores that read it.
  TORCHLASS_DEVICE void finish() const { wait_for_stores<0>(); }

 private:
  TORCHLASS_DEVICE bool has_source_ring() const {
    return (OutputOp::kCheap || Params::kUsualWithSources) && params_.sources_by_tma;
  }

  TORCHLASS_DEVICE SourceRing<Traits> source_ring() const {
    return {params_.source_ring, ring() + Traits::kSourceRingOffset, barriers_[warp_],
            sources_done_};
  }

  TORCHLASS_DEVICE char* ring() const { return shared_ + warp_ * Traits::kWarpBytes; }

  // Otherwise the compiler keeps every slot's address through the main loop, and spills.
  TORCHLASS_DEVICE void forget_addresses() {
    if (Traits::kFewRegisters) warp_ = arch::warp_index();
  }

  template <bool kAllowSources = true, class Body>
  TORCHLASS_DEVICE void with_unrolled_inputs(Coord origin, Body body) const {
    const auto run = [&]<bool kWithVectors, bool kWithSources>() {
      const auto vectors =
          params_.functor.template load_vectors<kWithVectors ? Map::Accumulators::kSize : 0>(
              origin.transposed_if(kTransposed), arch::lane_index());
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

  // One warp per scheduler runs this, so only independent instructions hide latency. A subtile's
  // arithmetic is therefore one block, with no branch, barrier or store inside it.
  template <bool kWithSources, class Function, class Vectors>
  TORCHLASS_DEVICE void run_unrolled(Function function, const Vectors& vectors,
                                     const Accumulators& d, int batch, Coord origin) {
    constexpr int kOutputSlots = kWithSources ? Traits::kSlotsBesideSources : kSlots;
    constexpr int kLookahead = kWithSources ? Traits::kSourceSlots : 0;
    LanePlace place(arch::lane_index());
    TORCHLASS_UNROLL
    for (int i = 0; i < Traits::kIterations; ++i) {
      // Registers are scarcest in the first subtile. It holds no results, and nothing across it.
      const bool holds_results = !Traits::kFewRegisters || i > 0;
      if (Traits::kFewRegisters && i == 1) place = LanePlace(arch::lane_index());
      char* const buffers = slot<kOutputSlots>(i);
      Array<Array<Matrices, Traits::kBlocks>, OutputOp::kOutputs> results;
      if (!holds_results) wait_for_stores<kOutputSlots - 1>();
      params_.functor.template apply<kWithSources>(
          function, warp::select_runs<Run>(d, i), vectors, i,
          kWithSources ? source_ring().wait(i) : nullptr, place,
          [&](int output, int block, const Matrices& pairs) {
            results[output][block] = pairs;
            if (!holds_results) stage_if_wanted(pairs, buffers, output, block, place);
          });
      // A lone slot is refilled at once. Otherwise the store's fence serves for that too.
      if (kLookahead == 1) with_fence([&] { source_ring().request(i + 1, batch, origin); });

      if (holds_results) {
        wait_for_stores<kOutputSlots - 1>();
        TORCHLASS_UNROLL
        for (int o = 0; o < OutputOp::kOutputs; ++o) {
          TORCHLASS_UNROLL
          for (int block = 0; block < Traits::kBlocks; ++block)
            stage_if_wanted(results[o][block], buffers, o, block, place);
        }
      }
      // The shuffles keep the compiler from computing all subtiles' coordinates ahead, and
      // spilling.
      const Coord fresh = Traits::kFewRegisters
                              ? Coord{arch::uniform(origin.row), arch::uniform(origin.col)}
                              : origin;
      with_fence([&] {
        if (kLookahead > 1) source_ring().request(i + kLookahead, batch, fresh);
        start_tma_store(buffers, batch, Traits::subtile_origin(fresh, i));
      });
    }
    if (kWithSources) sources_done_ = source_ring().after_tile();
    advance<kOutputSlots>(Traits::kIterations);
  }

  // Takes any inputs and any alignment. Sources arrive in the slots, and results replace them.
  TORCHLASS_DEVICE void run_looped(const Accumulators& d, int batch, Coord origin) const {
    constexpr int kLookahead = kSlots - 1;
    // Negative iterations only start loading sources.
    TORCHLASS_NO_UNROLL
    for (int i = params_.has_sources ? -kLookahead : 0; i < Traits::kIterations; ++i) {
      if (i >= 0) {
        const Coord at = Traits::subtile_origin(origin, i);
        const Run run = warp::select_runs<Run>(d, i);
        const auto compute = [&]<bool kWithInputs>() {
          const LanePlace place(arch::lane_index());
          const auto vectors =
              params_.functor.template load_vectors<kWithInputs ? Traits::kRegisters : 0>(
                  at, place.lane);
          params_.functor.specialise([&](auto function) {
            params_.functor.template apply<kWithInputs>(
                function, run, vectors, 0, slot(i), place,
                [&](int output, int block, const Matrices& pairs) {
                  stage_if_wanted(pairs, slot(i), output, block, place);
                });
          });
        };
        wait_for_stores<kLookahead>();
        !OutputOp::kCheap || params_.has_inputs ? compute.template operator()<true>()
                                                : compute.template operator()<!OutputOp::kCheap>();
        store(i, batch, at, arch::lane_index());
      }
      if (params_.has_sources) {
        wait_for_stores<1>();
        const int next = i + kLookahead;
        if (next < Traits::kIterations) {
          load_sources(slot(next), batch, Traits::subtile_origin(origin, next), arch::lane_index());
        }
        arch::cp_async_commit();
        arch::cp_async_wait<kLookahead - 1>();
      }
    }
  }

  template <int kRingSlots = kSlots>
  TORCHLASS_DEVICE char* slot(unsigned iteration) const {
    return ring() + (first_slot_ + iteration) % kRingSlots * Traits::kSlotBytes;
  }

  template <int kRingSlots = kSlots>
  TORCHLASS_DEVICE void advance(int iterations) {
    first_slot_ = (first_slot_ + iterations) % kRingSlots;
  }

  template <int kPending>
  TORCHLASS_DEVICE void wait_for_stores() const {
    if constexpr (Traits::kUseTma) arch::tma_store_wait<kPending>();
    __syncwarp();
  }

  TORCHLASS_DEVICE void load_sources(char* slot, int batch, Coord at, int lane) const {
    if (!Traits::Tile::active(lane)) return;
    TORCHLASS_UNROLL
    for (int i = 0; i < OutputOp::kSources; ++i) {
      if (i == 0 && !params_.source[i].ref) continue;
      const typename Traits::GlobalLoadSource from(params_.source[i], batch, at, lane);
      const typename Traits::SharedStoreSource to({slot + i * Layout::kBytes}, lane);
      if (params_.source[i].aligned) {
        tile::copy_async(from, to);
      } else {
        TORCHLASS_NO_UNROLL
        for (int access = 0; access < Traits::Tile::kAccesses; ++access)
          to.store(access, from.load(access));
      }
    }
  }

  TORCHLASS_DEVICE void stage_if_wanted(const Matrices& pairs, char* slot, int output, int block,
                                        LanePlace place) const {
    if (output > 0 && !params_.destination[output].ref) return;
    char* buffer = slot + output * Layout::kBytes;
    if constexpr (Traits::kUseTma) {
      arch::stmatrix<Traits::kMatrices, kTransposed>(buffer + place.matrix_row(block), pairs);
    } else {
      TORCHLASS_UNROLL
      for (int j = 0; j < Traits::kMatrices; ++j) {
        *reinterpret_cast<uint32_t*>(buffer + Traits::pair_offset(block, j, place.lane)) = pairs[j];
      }
    }
  }

  TORCHLASS_DEVICE void store(int iteration, int batch, Coord at, int lane) const {
    if constexpr (Traits::kUseTma) {
      if (params_.by_tma) return store_by_tma(slot(iteration), batch, at);
    }
    __syncwarp();
    if (!Traits::Tile::active(lane)) return;
    TORCHLASS_NO_UNROLL
    for (int o = 0; o < OutputOp::kOutputs; ++o) {
      const auto& destination = params_.destination[o];
      char* buffer = slot(iteration) + o * Layout::kBytes;
      if (!destination.ref) continue;
      if (!Traits::kUseTma && destination.aligned) {
        tile::copy(typename Traits::SharedLoadOutput({buffer}, lane),
                   typename Traits::GlobalStoreOutput(destination, batch, at, lane));
      } else {
        // Transposed subtiles lie below each other, so each is a strip of its own.
        constexpr int kPerStrip = kTransposed ? 1 : Traits::kIterationsPerStrip;
        tile::store_realigned<typename Traits::Tile, Layout>(
            TensorView<Element>{destination.ref, destination.extent}, batch, at,
            iteration % kPerStrip, kPerStrip, slot(iteration + kSlots - 1) + o * Layout::kBytes,
            buffer, lane);
      }
    }
  }

  // Runs `issue` in one lane, after all that the warp has done to shared memory.
  template <class Issue>
  static TORCHLASS_DEVICE void with_fence(Issue issue) {
    arch::fence_async_proxy();
    __syncwarp();
    if (arch::elect_one()) issue();
  }

  TORCHLASS_DEVICE void start_tma_store(char* slot, int batch, Coord at) const {
    TORCHLASS_UNROLL
    for (int o = 0; o < OutputOp::kOutputs; ++o) {
      if (o == 0 || params_.destination[o].ref)
        arch::tma_store(params_.map[o], batch, at, slot + o * Layout::kBytes);
    }
    arch::tma_store_commit();
  }

  TORCHLASS_DEVICE void store_by_tma(char* slot, int batch, Coord at) const {
    with_fence([&] { start_tma_store(slot, batch, at); });
  }

  const Params& params_;
  char* shared_;
  SourceBarriers* barriers_;
  int warp_;
  unsigned first_slot_ = 0, sources_done_ = 0;
};

}  // namespace torchlass::epilogue
