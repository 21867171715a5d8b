// Move one operand's tiles from global memory into a ring of stages, a K tile at a time.
#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/core/status.h"
#include "torchlass/tile/tile_iterator.h"

namespace torchlass::tile {

// The bytes that each access adds to its address.
struct InPlace {
  TORCHLASS_DEVICE int operator()(int) const { return 0; }
};

// For rows that start on 16 bytes. A tile has landed once the thread's cp.async group has. The
// iterator is asked once where the thread starts and what lies inside, so a step only adds.
template <class Element, class Layout, int kThreads>
class AlignedStream {
 public:
  using Traits = TileTraits<Layout::kRows, Layout::kCols, kThreads>;
  using Load =
      TileLoadIterator<Traits, Element, Layout::kTransposed ? Advance::kRow : Advance::kCol,
                       Space::kGlobal>;
  using Store = TileStoreIterator<Traits, Element, Advance::kStage, Space::kShared, Layout>;
  static_assert(Traits::active(kThreads - 1));

  struct Params {
    typename Load::Params load;
    // In bytes: from one of a thread's accesses to the next, and from its last to the next tile.
    int64_t to_next_access, to_next_tile;
  };

  // The view is MN by K. Only a stream that gathers has a use for picks.
  static Params lower(const TensorView<const void>& view, const int64_t*) {
    const typename Load::Params load(view.as<const Element>().transposed_if(Layout::kTransposed));
    require(load.aligned || view.extent.row == 0 || view.extent.col == 0,
            "this kernel needs operands with 16-byte aligned rows");
    const int64_t rest = load.advance_increment - (Traits::kAccesses - 1) * load.access_increment;
    return {load, load.access_increment * kElementBytes, rest * kElementBytes};
  }

  TORCHLASS_DEVICE AlignedStream(const Params& params, int batch, int mn, int k)
      : to_next_access_(params.to_next_access),
        to_next_tile_(Layout::kTransposed ? params.to_next_access : params.to_next_tile) {
    // Otherwise parts of this are worked out before the main loop, and stay in its registers.
    const int thread = arch::opaque_copy(int(threadIdx.x));
    const Load first(params.load, batch, Layout::stored_at(mn, k), thread);
    from_ = reinterpret_cast<const char*>(first.pointer(0));
    const int own_mn = Traits::coord(thread).transposed_if(Layout::kTransposed).row;
    left_ = params.load.extent.transposed_if(Layout::kTransposed).row - mn - own_mn;
  }

  // Copies one of `parts` shares of a tile that lies wholly inside K. The last share moves on to
  // the next tile. Past the edge of M or N the stage may hold anything, which reaches only sums
  // that are not stored.
  template <class Displacement = InPlace>
  TORCHLASS_DEVICE void copy(char* tile, int part, int parts, Displacement displacement = {}) {
    const Store to({tile}, threadIdx.x);
    TORCHLASS_UNROLL
    for (int i = 0; i < Traits::kAccesses; ++i) {
      if (i * parts / Traits::kAccesses != part) continue;
      arch::cp_async_if(is_inside(i), to.pointer(i), from_ + displacement(i));
      from_ += i < Traits::kAccesses - 1 ? to_next_access_ : to_next_tile_;
    }
  }

  // All of a tile that has only `depth` of K, with zeros past every edge.
  template <class Displacement = InPlace>
  TORCHLASS_DEVICE void copy_edge(char* tile, int depth, Displacement displacement = {}) {
    const int thread = arch::opaque_copy(int(threadIdx.x));
    const Store to({tile}, thread);
    const int own_k = Traits::coord(thread).transposed_if(Layout::kTransposed).col;
    const Coord left = Layout::stored_at(left_, depth - own_k);
    const int bytes = larger(0, smaller(left.col, int{Traits::kElements})) * kElementBytes;
    TORCHLASS_UNROLL
    for (int i = 0; i < Traits::kAccesses; ++i, from_ += to_next_access_) {
      arch::cp_async<16>(to.pointer(i), from_ + displacement(i),
                         i * Traits::kRowsPerAccess < left.row ? bytes : 0);
    }
  }

  // Later copies do nothing.
  TORCHLASS_DEVICE void stop() { left_ = 0; }

 protected:
  TORCHLASS_DEVICE bool is_inside(int access) const {
    return (Layout::kTransposed ? 0 : access * Traits::kRowsPerAccess) < left_;
  }

 private:
  static constexpr int kElementBytes = sizeof(Element);

  const char* from_;
  int64_t to_next_access_, to_next_tile_;
  // From the thread's first element to the edge of M or N.
  int left_;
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

 public:
  struct Params {
    typename Aligned::Load::Params chunks;
    typename Cursor::Params elements;
  };

  static Params lower(const TensorView<const void>& view, const int64_t*) {
    const TensorView<const void> stored = view.transposed_if(Layout::kTransposed);
    return {typename Aligned::Load::Params(stored.as<const Element>()),
            typename Cursor::Params(stored.as<const uint16_t>())};
  }

  TORCHLASS_DEVICE UnalignedStream(const Params& params, int batch, int mn, int k)
      : chunks_(params.chunks, batch, Layout::stored_at(mn, k), threadIdx.x),
        from_(params.elements, batch, Layout::stored_at(mn, k), threadIdx.x),
        is_aligned_(params.chunks.aligned) {}

  TORCHLASS_DEVICE void request(char* tile) {
    if (is_aligned_) return copy_async(chunks_, typename Aligned::Store({tile}, threadIdx.x));
    const uint16_t* from = from_.pointer(0);
    const int64_t increment = from_.pointer(1) - from;
    TORCHLASS_UNROLL
    for (int i = 0; i < Traits::kAccesses; ++i, from += increment)
      values_[i] = arch::load_or_zero(from_.valid(i), from);
  }

  TORCHLASS_DEVICE void hand_over(char* tile) {
    if (!is_aligned_) {
      const int own = Layout::offset(Traits::coord(threadIdx.x));
      TORCHLASS_UNROLL
      for (int i = 0; i < Traits::kAccesses; ++i) {
        // The swizzle is an XOR, and repeats after eight rows.
        const int row = i * Traits::kRowsPerAccess;
        char* const to = tile + (own ^ Layout::offset({row % 8, 0}));
        *reinterpret_cast<uint16_t*>(to + Layout::offset({row / 8 * 8, 0})) = values_[i];
      }
    }
    ++chunks_, ++from_;
  }

 private:
  typename Aligned::Load chunks_;
  Cursor from_;
  bool is_aligned_;
  uint16_t values_[Traits::kAccesses];
};

}  // namespace torchlass::tile
