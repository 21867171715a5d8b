// The staged epilogue's general path, for any inputs and any alignment. Sources arrive in a slot
// by tile iterators, and the functor's results replace them.
#pragma once

#include "torchlass/epilogue/staging_ring.h"
#include "torchlass/tile/realigning_store.h"

namespace torchlass::epilogue {

template <class Traits>
class LoopedStaging {
  using OutputOp = typename Traits::OutputOp;
  using Layout = typename Traits::Layout;
  using Functor = SubtileFunctor<Traits>;
  static constexpr int kLookahead = Traits::kSlots - 1;

 public:
  TORCHLASS_DEVICE LoopedStaging(StagingRing<Traits>& ring, int batch, Coord origin)
      : ring_(ring), params_(ring.params), batch_(batch), origin_(origin) {}

  TORCHLASS_DEVICE void run(const typename Traits::Accumulators& d) const {
    // Negative iterations only start loading sources.
    TORCHLASS_NO_UNROLL
    for (int i = params_.has_sources ? -kLookahead : 0; i < Traits::kIterations; ++i) {
      if (i >= 0) {
        const auto run = warp::select_runs<typename Functor::Run>(d, i);
        ring_.template wait_for_stores<kLookahead>();
        !OutputOp::kCheap || params_.has_inputs ? compute<true>(run, i)
                                                : compute<!OutputOp::kCheap>(run, i);
        store(i, arch::lane_index());
      }
      if (params_.has_sources) {
        ring_.template wait_for_stores<1>();
        if (i + kLookahead < Traits::kIterations) load_sources(i + kLookahead, arch::lane_index());
        arch::cp_async_commit();
        arch::cp_async_wait<kLookahead - 1>();
      }
    }
    ring_.advance(Traits::kIterations);
  }

 private:
  TORCHLASS_DEVICE Coord at(int iteration) const {
    return Traits::subtile_origin(origin_, iteration);
  }

  template <bool kWithInputs>
  TORCHLASS_DEVICE void compute(const typename Functor::Run& run, int iteration) const {
    const Functor& functor = params_.functor;
    const typename Traits::LanePlace place(arch::lane_index());
    const auto vectors = functor.template load_vectors<kWithInputs ? Traits::kRegisters : 0>(
        at(iteration), place.lane);
    char* const slot = ring_.slot(iteration);
    functor.specialise([&](auto function) {
      TORCHLASS_UNROLL
      for (int block = 0; block < Traits::kBlocks; ++block) {
        typename Functor::Sources sources{};
        if (kWithInputs) sources = functor.read_sources(slot + place.matrix_row(block));
        // Results replace the sources, and without stmatrix another lane may write them.
        if (kWithInputs && !Traits::kUseTma) __syncwarp();
        const auto results = functor.apply(function, run, vectors, 0, block, place.lane, sources);
        TORCHLASS_UNROLL
        for (int o = 0; o < results.kSize; ++o) ring_.stage(results[o], slot, o, block, place);
      }
    });
  }

  TORCHLASS_DEVICE void load_sources(int iteration, int lane) const {
    if (!Traits::Tile::active(lane)) return;
    TORCHLASS_UNROLL
    for (int i = 0; i < OutputOp::kSources; ++i) {
      if (i == 0 && !params_.source[i].ref) continue;
      const typename Traits::GlobalLoadSource from(params_.source[i], batch_, at(iteration), lane);
      const typename Traits::SharedStoreSource to({ring_.slot(iteration) + i * Layout::kBytes},
                                                  lane);
      if (params_.source[i].aligned) {
        tile::copy_async(from, to);
      } else {
        TORCHLASS_NO_UNROLL
        for (int access = 0; access < Traits::Tile::kAccesses; ++access)
          to.store(access, from.load(access));
      }
    }
  }

  TORCHLASS_DEVICE void store(int iteration, int lane) const {
    char* const slot = ring_.slot(iteration);
    if constexpr (Traits::kUseTma) {
      if (params_.by_tma)
        return ring_.with_fence([&] { ring_.start_store(slot, batch_, at(iteration)); });
    }
    __syncwarp();
    if (!Traits::Tile::active(lane)) return;
    TORCHLASS_NO_UNROLL
    for (int o = 0; o < OutputOp::kOutputs; ++o) {
      const auto& destination = params_.destination[o];
      char* buffer = slot + o * Layout::kBytes;
      if (!destination.ref) continue;
      if (!Traits::kUseTma && destination.aligned) {
        tile::copy(typename Traits::SharedLoadOutput({buffer}, lane),
                   typename Traits::GlobalStoreOutput(destination, batch_, at(iteration), lane));
      } else {
        // Transposed subtiles lie below each other, so each is a strip of its own.
        constexpr int kPerStrip = Traits::kTransposed ? 1 : Traits::kIterationsPerStrip;
        tile::store_realigned<typename Traits::Tile, Layout>(
            TensorView<typename Traits::Element>{destination.ref, destination.extent}, batch_,
            at(iteration), iteration % kPerStrip, kPerStrip,
            ring_.slot(iteration + kLookahead) + o * Layout::kBytes, buffer, lane);
      }
    }
  }

  StagingRing<Traits>& ring_;
  const StagedParams<Traits>& params_;
  int batch_;
  Coord origin_;
};

}  // namespace torchlass::epilogue
