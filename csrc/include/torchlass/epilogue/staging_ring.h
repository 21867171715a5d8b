#pragma once

#include "torchlass/epilogue/staged_params.h"

namespace torchlass::epilogue {

// One warp's slots in shared memory, each with a buffer per output, and the ways in and out.
template <class Traits>
class StagingRing {
  using Layout = typename Traits::Layout;

 public:
  using Matrices = arch::Matrices<Traits::kMatrices>;

  const StagedParams<Traits>& params;

  TORCHLASS_DEVICE StagingRing(const StagedParams<Traits>& params, char* shared, int warp,
                               SourceBarriers* barriers)
      : params(params), shared_(shared), barriers_(barriers), warp_(warp) {}

  // Otherwise the compiler keeps every slot's address through the main loop, and spills.
  TORCHLASS_DEVICE void forget_addresses() {
    if constexpr (Traits::kFewRegisters) {
      warp_ = arch::warp_index();
      start_ = arch::uniform_shared(shared_ + warp_ * Traits::kWarpBytes);
    }
  }

  // `kSlots` is smaller when sources have a ring of their own.
  template <int kSlots = Traits::kSlots>
  TORCHLASS_DEVICE char* slot(unsigned iteration) const {
    return start_ + (first_slot_ + iteration) % kSlots * Traits::kSlotBytes;
  }

  template <int kSlots = Traits::kSlots>
  TORCHLASS_DEVICE void advance(int iterations) {
    first_slot_ = (first_slot_ + iterations) % kSlots;
  }

  TORCHLASS_DEVICE SourceRing<Traits> sources() const {
    return {params.source_ring, start_ + Traits::kSourceRingOffset, barriers_[warp_],
            sources_done_};
  }

  TORCHLASS_DEVICE void advance_sources(int iterations) {
    sources_done_ = sources().after(iterations);
  }

  // A launch that takes the looped path never uses the sources' ring. Saying so frees a register.
  TORCHLASS_DEVICE void forget_sources() { sources_done_ = 0; }

  TORCHLASS_DEVICE bool is_wanted(int output) const {
    return output == 0 || params.destination[output].ref;
  }

  TORCHLASS_DEVICE void stage(const Matrices& pairs, char* slot, int output, int block,
                              typename Traits::LanePlace place) const {
    if (!is_wanted(output)) return;
    char* buffer = slot + output * Layout::kBytes;
    if constexpr (Traits::kUseTma) {
      arch::stmatrix<Traits::kMatrices, Traits::kTransposed>(buffer + place.matrix_row(block),
                                                             pairs);
    } else {
      TORCHLASS_UNROLL
      for (int j = 0; j < Traits::kMatrices; ++j) {
        *reinterpret_cast<uint32_t*>(buffer + Traits::pair_offset(block, j, place.lane)) = pairs[j];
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

  // For the lane that `with_fence` picks.
  template <int kOutputs = Traits::OutputOp::kOutputs>
  TORCHLASS_DEVICE void start_store(char* slot, int batch, Coord at) const {
    TORCHLASS_UNROLL
    for (int o = 0; o < kOutputs; ++o) {
      if (is_wanted(o)) arch::tma_store(params.map[o], batch, at, slot + o * Layout::kBytes);
    }
    arch::tma_store_commit();
  }

  template <int kPending>
  TORCHLASS_DEVICE void wait_for_stores() const {
    if constexpr (Traits::kUseTma) arch::tma_store_wait<kPending>();
    __syncwarp();
  }

 private:
  char* shared_;
  SourceBarriers* barriers_;
  int warp_;
  char* start_ = shared_ + warp_ * Traits::kWarpBytes;
  unsigned first_slot_ = 0, sources_done_ = 0;
};

}  // namespace torchlass::epilogue
