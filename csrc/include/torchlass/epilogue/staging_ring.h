// One warp's two rings of slots in shared memory, for sources on their way in and stores on their
// way out. A slot has a buffer for each tensor that this launch uses. Tensors move by TMA if all on
// their side are aligned, and otherwise by tile iterators.
#pragma once

#include "torchlass/arch/tma.h"
#include "torchlass/epilogue/staged_traits.h"
#include "torchlass/tile/any_alignment.h"
#include "torchlass/tile/tensor_map.h"

namespace torchlass::epilogue {

inline constexpr int kMaxSlots = 4;
using SourceBarriers = arch::Mbarrier[kMaxSlots];

// `kWide` is a bit mask of the 32-bit tensors.
template <class Traits, int kCount, unsigned kWide>
struct RingParams {
  // With a window, batch `b` of a tensor is the rows that come just before its row `b`.
  static constexpr int kWindowRows = Traits::Window::kRows;

  Array<CUtensorMap, Traits::kOnHopper ? kCount : 0> maps;
  Array<TensorRef<void>, kCount> refs;
  // Within a slot. Negative for a tensor that is left out.
  Array<int, kCount> offsets;
  int slots = 0, slot_bytes = 0, tma_bytes = 0;
  bool by_tma = false;

  // Calls `body` with a type of the tensor's size, and its layout.
#pragma nv_exec_check_disable
  static TORCHLASS_HOST_DEVICE void with_element(int index, auto body) {
    constexpr bool kAllWide = kWide == (1u << kCount) - 1;
    const bool is_wide = kAllWide || kWide >> index & 1;
    if constexpr (kWide != 0) {
      if (is_wide) body(float{}, typename Traits::template Layout<float>{});
    }
    if constexpr (!kAllWide) {
      if (!is_wide) body(uint16_t{}, typename Traits::template Layout<uint16_t>{});
    }
  }

  RingParams() = default;
  template <class Refs>
  RingParams(const Refs& given, Coord extent, int batches, int slot_count)
      : slots(slot_count), by_tma(Traits::kOnHopper) {
    if (kWindowRows) batches = extent.row + 1, extent.row = kWindowRows;
    for (int i = 0; i < kCount; ++i) {
      refs[i] = {const_cast<void*>(static_cast<const void*>(given[i].data)), given[i].stride};
      offsets[i] = refs[i] ? slot_bytes : -1;
      if (!refs[i]) continue;
      slot_bytes += Traits::kBufferBytes;
      const int bytes = kWide >> i & 1 ? 4 : 2;
      if (kWindowRows) {
        refs[i].stride.batch = refs[i].stride.row;
        refs[i].data = static_cast<char*>(refs[i].data) - kWindowRows * refs[i].stride.row * bytes;
      }
      by_tma &= suits_tma(refs[i], extent.col, batches, bytes);
    }
    require(by_tma || Traits::kHasIterators, "this kernel needs aligned outputs and sources");
    require(slot_bytes == 0 || (slots > 0 && slots <= kMaxSlots), "a ring has 1 to 4 slots");
    for (int i = 0; by_tma && i < kCount; ++i) {
      with_element(i, [&]<class Element, class Layout>(Element, Layout) {
        if (!refs[i]) return;
        const TensorView<Element> view{refs[i].template as<Element>(), extent, batches};
        maps[i] = tile::make_tensor_map<Layout>(view, Layout::kRows);
        tma_bytes += Layout::kBytes;
      });
    }
  }

  // Calls `body(view, layout, offset)` for each tensor that is given, from one copy of its code.
  TORCHLASS_DEVICE void for_each_tensor(Coord extent, auto body) const {
    if (kWindowRows) extent.row = kWindowRows;
    TORCHLASS_NO_UNROLL
    for (int i = 0; i < kCount; ++i) {
      with_element(i, [&]<class Element>(Element, auto layout) {
        if (offsets[i] >= 0)
          body(TensorView<Element>{refs[i].template as<Element>(), extent}, layout, offsets[i]);
      });
    }
  }
};

template <class Traits>
struct StagingParams : Tensors<typename Traits::Op> {
  RingParams<Traits, Traits::kStores, Traits::kWideStores> out;
  RingParams<Traits, Traits::kSources, Traits::kWideSources> in;
  int sources_offset = 0, warp_bytes = 0;

  StagingParams() = default;
  StagingParams(const Arguments& args, StagingSlots slots, int warp_budget)
      : Tensors<typename Traits::Op>(args),
        out(args.outputs, {args.extent.row, args.writable_cols()}, args.batches, slots.stores),
        in(args.sources, args.extent, args.batches, slots.sources),
        sources_offset(out.slots * out.slot_bytes),
        warp_bytes(sources_offset + in.slots * in.slot_bytes) {
    require(warp_bytes <= warp_budget, "the epilogue's slots do not fit in shared memory");
  }
};

// Where the rings stand. It outlives a tile, so that stores need not finish before the next begins.
struct RingPositions {
  int store_offset = 0;
  unsigned source_slot = 0, source_phase = 0;
};

// `kByTma`: the caller knows that both rings use TMA, so the other way is not compiled.
template <class Traits, bool kByTma = false>
struct StagingRing {
  const StagingParams<Traits>& params;
  char* start;
  arch::Mbarrier* full;
  RingPositions& now;
  int batch;
  Coord origin;

  // Fills the ring with the tile's first subtiles.
  TORCHLASS_DEVICE void request_first_sources() const {
    TORCHLASS_NO_UNROLL
    for (int i = 0, slot = now.source_slot; i < params.in.slots; ++i) {
      if (!by_tma(params.in)) {
        copy_sources(i, slot);
      } else if (arch::elect_one()) {
        request_sources(i, slot);
      }
      slot = slot + 1 == params.in.slots ? 0 : slot + 1;
    }
    __syncwarp();
  }

  TORCHLASS_DEVICE const char* wait_for_sources() const {
    if (by_tma(params.in)) {
      full[now.source_slot].wait(now.source_phase);
    } else {
      arch::cp_async_wait(params.in.slots - 1);
      __syncwarp();
    }
    return sources_at(now.source_slot);
  }

  TORCHLASS_DEVICE char* wait_for_store_slot() const {
    // Another segment's slots may have left by TMA, even if this one's do not.
    if constexpr (Traits::kOnHopper)
      arch::tma_store_wait(by_tma(params.out) ? params.out.slots - 1 : 0);
    __syncwarp();
    return start + now.store_offset;
  }

  // Sends off the strip's subtile that was staged, and refills the slot whose sources it used.
  TORCHLASS_DEVICE void exchange(int strip, int index, bool with_sources) const {
    const Coord at =
        Traits::subtile_origin(origin + Coord{strip * Traits::Map::kStripDelta, 0}, index);
    const int subtile = strip * Traits::kSubtilesPerStrip + index;
    if constexpr (Traits::kOnHopper) {
      if (by_tma(params.out) || with_sources) {
        arch::fence_async_proxy();
        __syncwarp();
        if (arch::elect_one()) {
          if (by_tma(params.out)) request_stores(at), arch::tma_store_commit();
          if (with_sources && by_tma(params.in))
            request_sources(subtile + params.in.slots, now.source_slot);
        }
      }
    }
    if (!kByTma && Traits::kHasIterators) __syncwarp();
    if (with_sources && !by_tma(params.in))
      copy_sources(subtile + params.in.slots, now.source_slot);
    if (!by_tma(params.out)) copy_stores(at);

    now.store_offset += params.out.slot_bytes;
    if (now.store_offset == params.sources_offset) now.store_offset = 0;
    if (with_sources && ++now.source_slot == params.in.slots)
      now.source_slot = 0, now.source_phase ^= 1;
  }

 private:
  static TORCHLASS_DEVICE bool by_tma(const auto& ring) {
    return Traits::kOnHopper && (kByTma || !Traits::kHasIterators || ring.by_tma);
  }

  TORCHLASS_DEVICE char* sources_at(int slot) const {
    return start + params.sources_offset + slot * params.in.slot_bytes;
  }

  // These two are for one lane.
  TORCHLASS_DEVICE void request_sources(int subtile, int slot) const {
    if (subtile >= Traits::kSubtiles) return;
    full[slot].arrive_expecting(params.in.tma_bytes);
    TORCHLASS_UNROLL
    for (int i = 0; i < Traits::kSources; ++i) {
      if (Traits::kSources > 1 && params.in.offsets[i] < 0) continue;
      arch::tma_load(sources_at(slot) + (i ? params.in.offsets[i] : 0), params.in.maps[i], batch,
                     Traits::subtile_origin(origin, subtile), full[slot], arch::CacheHint::kNormal);
    }
  }

  TORCHLASS_DEVICE void request_stores(Coord at) const {
    TORCHLASS_UNROLL
    for (int i = 0; i < Traits::kStores; ++i) {
      if (params.out.offsets[i] < 0) continue;
      arch::tma_store(params.out.maps[i], batch, at,
                      start + now.store_offset + (i ? params.out.offsets[i] : 0));
    }
  }

  // It commits past the last subtile too, so that the count of pending groups stays the same.
  TORCHLASS_DEVICE void copy_sources(int subtile, int slot) const {
    if (subtile < Traits::kSubtiles) {
      params.in.for_each_tensor(params.extent, [&]<class Layout>(auto view, Layout, int offset) {
        tile::start_loading<Layout>(view, batch, Traits::subtile_origin(origin, subtile),
                                    sources_at(slot) + offset, arch::lane_index());
      });
    }
    arch::cp_async_commit();
  }

  TORCHLASS_DEVICE void copy_stores(Coord at) const {
    params.out.for_each_tensor(params.extent, [&]<class Layout>(auto view, Layout, int offset) {
      tile::store_tile<Layout, !Traits::kOnHopper>(
          view, batch, at, start + now.store_offset + offset, arch::lane_index());
    });
  }
};

}  // namespace torchlass::epilogue
