#pragma once

#include "torchlass/arch/tma.h"
#include "torchlass/epilogue/staged_traits.h"
#include "torchlass/tile/tensor_map.h"

namespace torchlass::epilogue {

using SourceBarriers = arch::Mbarrier[kMaxSourceSlots];

// Brings one warp's sources into shared memory by TMA, some subtiles ahead of their use. The first
// are requested before the main loop, so the epilogue starts with them in hand.
template <class Traits>
class SourceRing {
  using Element = typename Traits::Element;
  using Layout = typename Traits::Layout;
  static constexpr int kSources = Traits::OutputOp::kSources;
  static constexpr unsigned kSlots = Traits::kSourceSlots;

 public:
  struct Params {
    Array<CUtensorMap, kSources> map;
    // Only the first source can be left out while others are given.
    int first = 0;

    Params() = default;
    explicit Params(const Arguments& args) : first(!args.sources[0]) {
      for (int i = first; i < kSources; ++i) {
        map[i] =
            tile::make_tensor_map<Layout>(args.view<const Element>(args.sources[i]), Layout::kRows);
      }
    }
  };

  // A tensor map cannot broadcast.
  static bool can_load(const Arguments& args) {
    for (const auto& source : args.sources.items) {
      if (source && !(source.rows_aligned_to(16 / sizeof(Element), sizeof(Element)) &&
                      source.stride.row >= args.extent.col &&
                      (args.batches == 1 || source.stride.batch != 0))) {
        return false;
      }
    }
    return true;
  }

  // `done` counts the subtiles of the warp's earlier strips, as `after` gives it.
  TORCHLASS_DEVICE SourceRing(const Params& params, char* slots, arch::Mbarrier* full,
                              unsigned done)
      : params_(params), slots_(slots), full_(full), done_(done) {}

  // This and `request` are for one lane.
  TORCHLASS_DEVICE void init() const {
    TORCHLASS_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) full_[slot].init(1);
    arch::Mbarrier::fence_init();
    arch::fence_async_proxy();
  }

  // The warp must have read the subtile that last held this slot.
  TORCHLASS_DEVICE void request(int iteration, int batch, Coord origin) const {
    arch::Mbarrier& full = full_[(done_ + iteration) % kSlots];
    full.arrive_expecting((kSources - params_.first) * Layout::kBytes);
    TORCHLASS_UNROLL
    for (int i = 0; i < kSources; ++i) {
      if (i > 0 || params_.first == 0) {
        arch::tma_load(slot(iteration) + i * Layout::kBytes, params_.map[i], batch,
                       Traits::subtile_origin(origin, iteration), full, arch::CacheHint::kNormal);
      }
    }
  }

  TORCHLASS_DEVICE const char* wait(int iteration) const {
    const unsigned count = done_ + iteration;
    full_[count % kSlots].wait(count / kSlots % 2);
    return slot(iteration);
  }

  TORCHLASS_DEVICE unsigned after(int iterations) const {
    return (done_ + iterations) % (2 * kSlots);
  }

 private:
  TORCHLASS_DEVICE char* slot(int iteration) const {
    return slots_ + (done_ + iteration) % kSlots * kSources * Layout::kBytes;
  }

  const Params& params_;
  char* slots_;
  arch::Mbarrier* full_;
  unsigned done_;
};

}  // namespace torchlass::epilogue
