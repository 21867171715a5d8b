// The epilogue that passes 16-bit results through shared memory, to write whole lines.
//
// Each warp works alone on a ring of slots, so nothing here waits for another warp. Sources arrive
// in a slot ahead of time, the functor's results replace them, and the slot leaves by TMA or by
// tile iterators while the next one is computed.
#pragma once

#include "torchlass/arch/tma.h"
#include "torchlass/epilogue/subtile.h"
#include "torchlass/tile/realigning_store.h"
#include "torchlass/tile/tensor_map.h"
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

  struct Params {
    Array<CUtensorMap, OutputOp::kOutputs> map;
    Array<typename Traits::GlobalStoreOutput::Params, OutputOp::kOutputs> destination;
    Array<typename Traits::GlobalLoadSource::Params, OutputOp::kSources> source;
    SubtileFunctor<Traits> functor;
    bool has_inputs = false, has_sources = false, by_tma = false, unrolled = false;

    Params() = default;
    explicit Params(const Arguments& args)
        : functor(args),
          has_inputs(args.has_inputs()),
          by_tma(Traits::kUseTma && args.extent.col % Chunk::kElements == 0) {
      for (int i = 0; i < OutputOp::kOutputs; ++i) {
        destination[i] =
            typename Traits::GlobalStoreOutput::Params(args.view<Element>(args.outputs[i]));
        if (args.outputs[i]) by_tma &= destination[i].aligned;
      }
      for (int i = 0; by_tma && i < OutputOp::kOutputs; ++i) {
        if (!args.outputs[i]) continue;
        map[i] = tile::make_tensor_map<Layout>(args.view<Element>(args.outputs[i]), Layout::kRows);
      }
      bool sources_aligned = true;
      for (int i = 0; i < OutputOp::kSources; ++i) {
        source[i] =
            typename Traits::GlobalLoadSource::Params(args.view<const Element>(args.sources[i]));
        has_sources |= bool(args.sources[i]);
        sources_aligned &= !args.sources[i] || source[i].aligned;
      }
      unrolled = by_tma && sources_aligned &&
                 (OutputOp::kCheap || has_sources == (kUsualWithSources && OutputOp::kSources > 0));
    }
  };

  TORCHLASS_DEVICE StagedEpilogue(const Params& params, char* shared, int warp)
      : params_(params), ring_(shared + warp * Traits::kWarpBytes) {}

  TORCHLASS_DEVICE void prefetch_tensor_maps() const {
    TORCHLASS_UNROLL
    for (int o = 0; o < OutputOp::kOutputs; ++o) {
      if (params_.by_tma && params_.destination[o].ref) arch::prefetch_tensor_map(params_.map[o]);
    }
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
        const Coord at = Traits::subtile_origin(origin, iteration) + Coord{lane, 0};
        if (lane < Layout::kRows && at.row < source.extent.row && at.col < source.extent.col) {
          arch::prefetch_l2(source.ref.pointer(batch, at));
        }
      }
    }
  }

  TORCHLASS_DEVICE void operator()(const Accumulators& d, int batch, Coord origin) {
    if (!Traits::kUseTma || !params_.unrolled) {
      run_looped(d, batch, origin);
    } else if constexpr (Traits::kUseTma) {
      with_unrolled_inputs(origin, [&]<bool kWithSources>(auto function, const auto& vectors) {
        run_unrolled<kWithSources>(function, vectors, d, batch, origin);
      });
    }
    first_slot_ = (first_slot_ + Traits::kIterations) % kSlots;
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
    first_slot_ = (first_slot_ + 1) % kSlots;
  }

  // Shared memory must outlive the stores that read it.
  TORCHLASS_DEVICE void finish() const { wait_for_stores<0>(); }

 private:
  // An unrolled epilogue is long, so it exists only for the inputs that a functor usually has. A
  // second source is never left out, and neither is the only input.
  static constexpr bool kUsualWithSources = OutputOp::kSources > 1 || OutputOp::kRowVectors == 0;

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
      run.template operator()<true, kUsualWithSources>();
    } else if (kAllowSources && params_.has_sources) {
      run.template operator()<true, kAllowSources>();
    } else {
      params_.has_inputs ? run.template operator()<true, false>()
                         : run.template operator()<false, false>();
    }
  }

  // Beside a running wgmma a warp issues only about one instruction in four clocks, so ping-pong
  // hides an epilogue only if it is stripped of all address arithmetic and branches.
  template <bool kWithSources, class Function, class Vectors>
  TORCHLASS_DEVICE void run_unrolled(Function function, const Vectors& vectors,
                                     const Accumulators& d, int batch, Coord origin) const {
    constexpr int kLookahead = kSlots - 1;
    LanePlace place(arch::lane_index());
    const auto request = [&](int i) {
      if (i < Traits::kIterations)
        load_sources<true>(slot(i), batch, Traits::subtile_origin(origin, i),
                           Traits::kFewRegisters ? arch::lane_index() : place.lane);
      arch::cp_async_commit();
    };
    if constexpr (kWithSources) {
      wait_for_stores<1>();
      TORCHLASS_UNROLL
      for (int i = 0; i < kLookahead; ++i) request(i);
    }
    TORCHLASS_UNROLL
    for (int i = 0; i < Traits::kIterations; ++i) {
      if constexpr (kWithSources) arch::cp_async_wait<kLookahead - 1>();
      wait_for_stores<kLookahead>();
      // Registers are scarcest in the first subtile, so nothing is kept across it.
      if (Traits::kFewRegisters && i == 1) place = LanePlace(arch::lane_index());
      params_.functor.template apply<kWithSources>(
          function, warp::select_runs<Run>(d, i), vectors, i, slot(i), place,
          [&](int output, int block, const Matrices& pairs) {
            stage_if_wanted(pairs, slot(i), output, block, place);
            // With two slots, refilling midway hides half of the store's wait and half of the
            // load's.
            if (kWithSources && kSlots == 2 && output == OutputOp::kOutputs - 1 &&
                block == (Traits::kBlocks - 1) / 2) {
              wait_for_stores<0>();
              request(i + 1);
            }
          });
      // The shuffles keep the compiler from computing all subtiles' coordinates ahead, and
      // spilling.
      const Coord fresh = Traits::kFewRegisters
                              ? Coord{arch::uniform(origin.row), arch::uniform(origin.col)}
                              : origin;
      store_by_tma(slot(i), batch, Traits::subtile_origin(fresh, i));
      if constexpr (kWithSources && kSlots > 2) {
        if (i + kLookahead < Traits::kIterations) wait_for_stores<1>();
        request(i + kLookahead);
      }
    }
  }

  // Takes any inputs and any alignment.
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
          load_sources<false>(slot(next), batch, Traits::subtile_origin(origin, next),
                              arch::lane_index());
        }
        arch::cp_async_commit();
        arch::cp_async_wait<kLookahead - 1>();
      }
    }
  }

  TORCHLASS_DEVICE char* slot(unsigned iteration) const {
    return ring_ + (first_slot_ + iteration) % kSlots * Traits::kSlotBytes;
  }

  template <int kPending>
  TORCHLASS_DEVICE void wait_for_stores() const {
    if constexpr (Traits::kUseTma) arch::tma_store_wait<kPending>();
    __syncwarp();
  }

  template <bool kKnownAligned>
  TORCHLASS_DEVICE void load_sources(char* slot, int batch, Coord at, int lane) const {
    if (!Traits::Tile::active(lane)) return;
    TORCHLASS_UNROLL
    for (int i = 0; i < OutputOp::kSources; ++i) {
      if (i == 0 && !params_.source[i].ref) continue;
      const typename Traits::GlobalLoadSource from(params_.source[i], batch, at, lane);
      const typename Traits::SharedStoreSource to({slot + i * Layout::kBytes}, lane);
      if (kKnownAligned || params_.source[i].aligned) {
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

  TORCHLASS_DEVICE void store_by_tma(char* slot, int batch, Coord at) const {
    arch::fence_async_proxy();
    __syncwarp();
    if (!arch::elect_one()) return;
    TORCHLASS_UNROLL
    for (int o = 0; o < OutputOp::kOutputs; ++o) {
      if (o == 0 || params_.destination[o].ref)
        arch::tma_store(params_.map[o], batch, at, slot + o * Layout::kBytes);
    }
    arch::tma_store_commit();
  }

  const Params& params_;
  char* ring_;
  unsigned first_slot_ = 0;
};

}  // namespace torchlass::epilogue
