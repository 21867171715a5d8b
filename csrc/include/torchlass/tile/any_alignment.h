// One warp moves a small tile between shared memory and a tensor that may lie anywhere.
#pragma once

#include "torchlass/tile/tile_iterator.h"
#include "torchlass/tile/unaligned_store.h"

namespace torchlass::tile {

// Calls `body` with the traits of the widest access to floats that the view allows.
template <class Layout>
TORCHLASS_DEVICE void with_float_traits(const TensorView<float>& view, auto body) {
  if (view.ref.rows_aligned_to(4, sizeof(float)) && view.extent.col % 4 == 0) {
    body(TileTraits<Layout::kRows, Layout::kCols, kWarpSize, 4>{});
  } else {
    body(TileTraits<Layout::kRows, Layout::kCols, kWarpSize, 1>{});
  }
}

// The tile is there once the warp's cp.async group is complete.
template <class Layout, class Element>
TORCHLASS_DEVICE void start_loading(const TensorView<Element>& view, int batch, Coord origin,
                                    char* tile, int lane) {
  const auto load = [&]<class Traits>(Traits) {
    using Load = TileLoadIterator<Traits, Element, Advance::kCol, Space::kGlobal>;
    using Store = TileStoreIterator<Traits, Element, Advance::kStage, Space::kShared, Layout>;
    if (!Traits::active(lane)) return;
    const typename Load::Params params(view.template as<const Element>());
    const Load from(params, batch, origin, lane);
    const Store to({tile}, lane);
    if (sizeof(Element) == sizeof(float) || params.aligned) {
      copy_async(from, to);
    } else {
      TORCHLASS_NO_UNROLL
      for (int i = 0; i < Traits::kAccesses; ++i) to.store(i, from.load(i));
    }
  };
  if constexpr (sizeof(Element) == sizeof(float)) {
    with_float_traits<Layout>(view, load);
  } else {
    load(TileTraits<Layout::kRows, Layout::kCols, kWarpSize>{});
  }
}

// Moves a tile that crosses no edge. With no branch between them, its accesses overlap.
template <class Load, class Store>
TORCHLASS_DEVICE void copy_inside(const Load& from, const Store& to) {
  using Access = typename Load::Traits::Access;
  Array<Access, Load::Traits::kAccesses> values;
  TORCHLASS_UNROLL
  for (int i = 0; i < values.kSize; ++i) values[i] = from.load(i);
  TORCHLASS_UNROLL
  for (int i = 0; i < values.kSize; ++i) *reinterpret_cast<Access*>(to.pointer(i)) = values[i];
}

// `kOftenAligned` adds a quicker way for 16-bit rows that start on 16 bytes.
template <class Layout, bool kOftenAligned, class Element>
TORCHLASS_DEVICE void store_tile(const TensorView<Element>& view, int batch, Coord origin,
                                 char* tile, int lane) {
  const auto store = [&]<class Traits>(Traits) {
    using Store = TileStoreIterator<Traits, Element, Advance::kCol, Space::kGlobal>;
    const typename Store::Params params(view);
    const TileLoadIterator<Traits, Element, Advance::kStage, Space::kShared, Layout> from({tile},
                                                                                          lane);
    const Store to(params, batch, origin, lane);
    if constexpr (kOftenAligned && sizeof(Element) < sizeof(float)) {
      const Coord end = origin + Coord{Layout::kRows, Layout::kCols};
      if (end.row <= view.extent.row && end.col <= view.extent.col) return copy_inside(from, to);
    }
    copy(from, to);
  };
  if constexpr (sizeof(Element) == sizeof(float)) {
    with_float_traits<Layout>(view, store);
  } else {
    using Traits = TileTraits<Layout::kRows, Layout::kCols, kWarpSize>;
    if (kOftenAligned && view.ref.rows_aligned_to(Chunk::kElements, sizeof(Element))) {
      if (Traits::active(lane)) store(Traits{});
    } else {
      store_unaligned<Layout>(view, batch, origin, tile, lane);
    }
  }
}

}  // namespace torchlass::tile
