#pragma once

#include <utility>

#include "torchlass/tile/operand_stream.h"

namespace torchlass::tile {

// An AlignedStream whose rows are picked from a matrix by index. It walks the matrix's first row,
// and each access adds the distance to its own.
template <class Element, class Layout, int kThreads>
class GatheredStream : public AlignedStream<Element, Layout, kThreads> {
  using Aligned = AlignedStream<Element, Layout, kThreads>;
  using Traits = typename Aligned::Traits;
  static_assert(!Layout::kTransposed);

 public:
  struct Params {
    typename Aligned::Params first_row;
    const int64_t* picks;
    uint32_t row_bytes;
  };

  static Params lower(TensorView<const void> view, const int64_t* picks) {
    const int64_t stride = std::exchange(view.ref.stride.row, 0);
    require(picks && stride % Traits::kElements == 0 && stride < 1 << 30,
            "gathering needs indices, and aligned rows that are under 2**30 elements apart");
    return {Aligned::lower(view, nullptr), picks, uint32_t(stride * sizeof(Element))};
  }

  TORCHLASS_DEVICE GatheredStream(const Params& params, int batch, int mn, int k)
      : Aligned(params.first_row, batch, mn, k), row_bytes_(params.row_bytes) {
    TORCHLASS_UNROLL
    for (int i = 0; i < Traits::kAccesses; ++i)
      picks_[i] = this->is_inside(i) ? params.picks[mn + Traits::coord(threadIdx.x, i).row] : 0;
  }

  TORCHLASS_DEVICE void copy(char* tile, int part, int parts) {
    Aligned::copy(tile, part, parts, [&](int access) { return distance(access); });
  }
  TORCHLASS_DEVICE void copy_edge(char* tile, int depth) {
    Aligned::copy_edge(tile, depth, [&](int access) { return distance(access); });
  }

 private:
  TORCHLASS_DEVICE uint64_t distance(int access) const {
    return uint64_t{row_bytes_} * picks_[access];
  }

  uint32_t row_bytes_;
  Array<uint32_t, Traits::kAccesses> picks_;
};

}  // namespace torchlass::tile
