// Move one operand's tiles from global memory into a ring of stages, a K tile at a time.
#pragma once

#include "torchlass/core/status.h"
#include "torchlass/tile/tile_iterator.h"

namespace torchlass::tile {

// For rows that start on 16 bytes. A tile has landed once the thread's cp.async group has.
template <class Element, class Layout, int kThreads>
class AlignedStream {
 public:
  using Traits = TileTraits<Layout::kRows, Layout::kCols, kThreads>;
  using Load =
      TileLoadIterator<Traits, Element, Layout::kTransposed ? Advance::kRow : Advance::kCol,
                       Space::kGlobal>;
  using Store = TileStoreIterator<Traits, Element, Advance::kStage, Space::kShared, Layout>;
  static_assert(Traits::active(kThreads - 1));
  using Params = typename Load::Params;

  // The view is MN by K.
  static Params lower(const TensorView<const Element>& view) {
    const Params params(view.transposed_if(Layout::kTransposed));
    require(params.aligned || view.extent.col == 0,
            "this kernel needs operands with 16-byte aligned rows");
    return params;
  }

  TORCHLASS_DEVICE AlignedStream(const Params& params, const typename Store::Params& ring,
                                 int batch, int mn, int k)
      : from_(params, batch, Layout::stored_at(mn, k), threadIdx.x), to_(ring, threadIdx.x) {}

  // Every operand's tile is requested before any is handed over, so that their latencies overlap.
  TORCHLASS_DEVICE void request() const { copy_async(from_, to_); }
  TORCHLASS_DEVICE void hand_over() { ++from_, ++to_; }
  TORCHLASS_DEVICE char* stage() const { return to_.stage(); }

 private:
  Load from_;
  Store to_;
};

// For any strides. Unless the rows happen to be aligned, single elements pass through registers.
// Neighbouring threads take neighbouring ones, which costs fewer instructions than shifting chunks.
template <class Element, class Layout, int kThreads>
class UnalignedStream {
  using Aligned = AlignedStream<Element, Layout, kThreads>;
  using Traits = TileTraits<Layout::kRows, Layout::kCols, kThreads, 1>;
  using Cursor =
      TileCursor<Traits, const uint16_t, Layout::kTransposed ? Advance::kRow : Advance::kCol,
                 Space::kGlobal, void>;
  using Ring = typename Aligned::Store::Params;

 public:
  struct Params {
    typename Aligned::Params chunks;
    typename Cursor::Params elements;
  };

  static Params lower(const TensorView<const Element>& view) {
    const auto stored = view.transposed_if(Layout::kTransposed);
    return {
        typename Aligned::Params(stored),
        typename Cursor::Params(stored.template as<const void>().template as<const uint16_t>())};
  }

  TORCHLASS_DEVICE UnalignedStream(const Params& params, const Ring& ring, int batch, int mn, int k)
      : aligned_(params.chunks, ring, batch, mn, k),
        from_(params.elements, batch, Layout::stored_at(mn, k), threadIdx.x),
        is_aligned_(params.chunks.aligned) {}

  TORCHLASS_DEVICE void request() {
    if (is_aligned_) return aligned_.request();
    const uint16_t* from = from_.pointer(0);
    const int64_t increment = from_.pointer(1) - from;
    TORCHLASS_UNROLL
    for (int i = 0; i < Traits::kAccesses; ++i, from += increment)
      values_[i] = arch::load_or_zero(from_.valid(i), from);
  }

  TORCHLASS_DEVICE void hand_over() {
    if (!is_aligned_) {
      const int own = Layout::offset(Traits::coord(threadIdx.x));
      TORCHLASS_UNROLL
      for (int i = 0; i < Traits::kAccesses; ++i) {
        // The swizzle is an XOR, and repeats after eight rows.
        const int row = i * Traits::kRowsPerAccess;
        char* const to = aligned_.stage() + (own ^ Layout::offset({row % 8, 0}));
        *reinterpret_cast<uint16_t*>(to + Layout::offset({row / 8 * 8, 0})) = values_[i];
      }
    }
    aligned_.hand_over(), ++from_;
  }

 private:
  Aligned aligned_;
  Cursor from_;
  bool is_aligned_;
  uint16_t values_[Traits::kAccesses];
};

}  // namespace torchlass::tile
