// Iterators that let a group of threads move a tile, a Chunk or a few floats per access.
#pragma once

#include <type_traits>

#include "torchlass/arch/memory.h"
#include "torchlass/core/chunk.h"
#include "torchlass/core/tensor_ref.h"

namespace torchlass::tile {

enum class Space { kGlobal, kShared };

// Where `++` moves the tile. A shared iterator moves round the stages of a ring instead.
enum class Advance { kRow, kCol, kStage };

// An access of floats lies wholly inside a tensor, or wholly outside.
template <int kCount>
struct alignas(kCount * sizeof(float)) Floats : Array<float, kCount> {};

// Which thread accesses what: neighbouring threads take neighbouring accesses of a row.
template <int Rows, int Cols, int kThreads, int kAccessElements = Chunk::kElements>
struct TileTraits {
  using Access =
      std::conditional_t<kAccessElements == Chunk::kElements, Chunk, Floats<kAccessElements>>;
  static constexpr int kElements = kAccessElements;
  static constexpr int kRows = Rows, kCols = Cols;
  static constexpr int kThreadsPerRow = kCols / kElements;
  static constexpr int kRowsPerAccess = kThreads / kThreadsPerRow;
  static constexpr int kAccesses = ceil_div(kRows, kRowsPerAccess);
  static_assert(kCols % kElements == 0 && kThreads % kThreadsPerRow == 0);
  static_assert(kRows % kRowsPerAccess == 0 || kAccesses == 1);

  static TORCHLASS_HOST_DEVICE constexpr Coord coord(unsigned thread, int access = 0) {
    return {static_cast<int>(thread / kThreadsPerRow) + access * kRowsPerAccess,
            static_cast<int>(thread % kThreadsPerRow) * kElements};
  }

  // The place that a thread should take, so that neighbours read neighbouring single elements.
  static TORCHLASS_HOST_DEVICE int place_of(unsigned thread, const Strides& stride) {
    return stride.col <= stride.row
               ? thread
               : thread % kRowsPerAccess * kThreadsPerRow + thread / kRowsPerAccess;
  }

  // False for the threads that a small tile leaves without work.
  static TORCHLASS_HOST_DEVICE constexpr bool active(int thread) {
    return kRows >= kRowsPerAccess || coord(thread).row < kRows;
  }
};

// A thread's position in a tile: the part that load and store iterators share.
template <class Traits, class Element, Advance kAdvance, Space kSpace, class Layout>
class TileCursor;

template <class Traits, class Element, Advance kAdvance>
class TileCursor<Traits, Element, kAdvance, Space::kGlobal, void> {
 public:
  struct Params {
    TensorRef<Element> ref;
    Coord extent;
    int64_t access_increment = 0, advance_increment = 0;
    bool aligned = false;

    Params() = default;
    TORCHLASS_HOST_DEVICE explicit Params(const TensorView<Element>& view)
        : ref(view.ref),
          extent(view.extent),
          access_increment(Traits::kRowsPerAccess * ref.stride.row),
          advance_increment(kStepRows * ref.stride.row + kStepCols * ref.stride.col),
          aligned(ref.rows_aligned_to(Traits::kElements, sizeof(Element))) {}
  };

  TORCHLASS_HOST_DEVICE TileCursor(const Params& params, int batch, Coord origin, int thread)
      : params_(params) {
    const Coord at = origin + Traits::coord(thread);
    pointer_ = params.ref.pointer(batch, at);
    left_ = {params.extent.row - at.row, params.extent.col - at.col};
  }

  TORCHLASS_HOST_DEVICE Element* pointer(int access) const {
    return pointer_ + access * params_.access_increment;
  }

  // How many of this access's elements lie inside the tensor.
  TORCHLASS_HOST_DEVICE int valid(int access) const {
    const int cols = larger(0, smaller(left_.col, int{Traits::kElements}));
    return access * Traits::kRowsPerAccess < left_.row ? cols : 0;
  }

  // Moves the edge in, so that only this many more tiles lie inside.
  TORCHLASS_HOST_DEVICE void limit_to(int tiles) {
    int& left = kAdvance == Advance::kRow ? left_.row : left_.col;
    left = smaller(left, tiles * (kStepRows + kStepCols));
  }

  TORCHLASS_HOST_DEVICE void operator++() {
    pointer_ += params_.advance_increment;
    left_ = {left_.row - kStepRows, left_.col - kStepCols};
  }

 protected:
  static constexpr int kStepRows = kAdvance == Advance::kRow ? Traits::kRows : 0;
  static constexpr int kStepCols = kAdvance == Advance::kCol ? Traits::kCols : 0;

  const Params& params_;
  Element* pointer_;
  Coord left_;
};

template <class Traits, class Element, class Layout>
class TileCursor<Traits, Element, Advance::kStage, Space::kShared, Layout> {
 public:
  struct Params {
    char* storage;
    int stage_bytes = 0, stages = 1;
  };

  TORCHLASS_HOST_DEVICE TileCursor(const Params& params, int thread)
      : params_(params), thread_(thread) {}

  TORCHLASS_HOST_DEVICE typename Traits::Access* pointer(int access) const {
    // Rows that are a whole swizzle period apart differ by a constant.
    constexpr bool kPeriodic = Traits::kRowsPerAccess % 8 == 0;
    const int offset = kPeriodic ? Layout::offset(Traits::coord(thread_)) +
                                       Layout::offset(Traits::coord(0, access))
                                 : Layout::offset(Traits::coord(thread_, access));
    return reinterpret_cast<typename Traits::Access*>(stage() + offset);
  }

  TORCHLASS_HOST_DEVICE char* stage() const { return params_.storage + stage_offset_; }

  TORCHLASS_HOST_DEVICE void operator++() {
    stage_offset_ += params_.stage_bytes;
    if (stage_offset_ == params_.stages * params_.stage_bytes) stage_offset_ = 0;
  }

 private:
  Params params_;
  int thread_, stage_offset_ = 0;
};

// Reads a tile. In global memory any strides will do, and what lies past an edge reads as zero.
// `Layout` is the SharedTile, and so the swizzle, of a tile in shared memory.
template <class Traits_, class Element, Advance kAdvance, Space kSpace, class Layout = void>
struct TileLoadIterator : TileCursor<Traits_, const Element, kAdvance, kSpace, Layout> {
  using Traits = Traits_;
  using TileCursor<Traits, const Element, kAdvance, kSpace, Layout>::TileCursor;

  TORCHLASS_HOST_DEVICE typename Traits::Access load(int access) const {
    if constexpr (kSpace == Space::kShared) {
      return *this->pointer(access);
    } else if constexpr (sizeof(Element) == sizeof(float)) {
      typename Traits::Access values{};
      arch::load_if(this->valid(access), values, this->pointer(access));
      return values;
    } else {
      return Chunk::gather(this->pointer(access), this->params_.ref.stride.col,
                           this->valid(access));
    }
  }
};

// Writes a tile. In global memory accesses must be aligned, and nothing past an edge is written.
template <class Traits_, class Element, Advance kAdvance, Space kSpace, class Layout = void>
struct TileStoreIterator : TileCursor<Traits_, Element, kAdvance, kSpace, Layout> {
  using Traits = Traits_;
  using TileCursor<Traits, Element, kAdvance, kSpace, Layout>::TileCursor;

  TORCHLASS_HOST_DEVICE void store(int access, const typename Traits::Access& value) const {
    if constexpr (kSpace == Space::kShared) {
      *this->pointer(access) = value;
    } else if constexpr (sizeof(Element) == sizeof(float)) {
      arch::store_if(this->valid(access), this->pointer(access), value);
    } else {
      value.store(this->pointer(access), 0, this->valid(access));
    }
  }
};

// Asks L2 for the start of each row of the global tile at `origin`, one row per lane.
template <class Traits, class Element>
TORCHLASS_DEVICE void prefetch_rows(const TensorView<Element>& view, int batch, Coord origin,
                                    int lane) {
  const Coord at = origin + Coord{lane, 0};
  if (lane < Traits::kRows && at.row < view.extent.row && at.col < view.extent.col)
    arch::prefetch_l2(view.ref.pointer(batch, at));
}

// Moves one tile through registers.
template <class Load, class Store>
TORCHLASS_HOST_DEVICE void copy(const Load& from, const Store& to) {
  TORCHLASS_UNROLL
  for (int access = 0; access < Load::Traits::kAccesses; ++access) {
    to.store(access, from.load(access));
  }
}

// Starts moving one tile from aligned global memory to shared memory.
template <class Load, class Store>
TORCHLASS_DEVICE void copy_async(const Load& from, const Store& to) {
  TORCHLASS_UNROLL
  for (int access = 0; access < Load::Traits::kAccesses; ++access) {
    arch::cp_async<sizeof(typename Load::Traits::Access)>(
        to.pointer(access), from.pointer(access),
        from.valid(access) * sizeof(*from.pointer(access)));
  }
}

}  // namespace torchlass::tile
