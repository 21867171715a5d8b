#pragma once

#include "torchlass/arch/mbarrier.h"
#include "torchlass/arch/memory.h"
#include "torchlass/arch/thread.h"
#include "torchlass/core/status.h"
#include "torchlass/core/tensor_ref.h"
#include "torchlass/tile/shared_tile.h"

namespace torchlass::tile {

// Loads the tiles of an operand whose rows are picked from a matrix by index. TMA cannot do
// that on Hopper, so warps copy them with cp.async, into the layout that TMA would give.
template <class Element_, int kExtent, int kDepth, Majors kMajors, int kSegments, int kStacked>
class GatherLoader {
  static_assert(kMajors == Majors::kK && kSegments * kStacked == 1);

 public:
  using Element = Element_;
  template <Major kMajor>
  using Tile = OperandTile<Element, kExtent, kDepth, kMajor>;
  using Layout = Tile<Major::kK>;
  using Views = Array<TensorView<const Element>, 1>;
  static constexpr int kBytes = Layout::kBytes;
  static constexpr int kGatheringWarps = 2;

 private:
  static constexpr int kChunkCols = 16 / sizeof(Element), kRowBytes = Layout::Swizzle::kBytes;
  static constexpr int kLanesPerRow = 8, kRowsPerAccess = kWarpSize / kLanesPerRow;
  static_assert(kRowBytes == 16 * kLanesPerRow && Layout::kBoxes == 1);

 public:
  struct Params {
    const char* matrix;
    const int64_t* picks;
    uint32_t row_bytes;
    Coord extent;

    Params() = default;
    Params(const Views& views, const int64_t* picks, int sharers) : picks(picks) {
      const auto& view = views[0];
      require(picks && sharers == 1, "a gathered operand needs indices, and cannot be multicast");
      require(view.extent.col % kChunkCols == 0 && view.ref.stride.row < 1 << 30,
              "a gathered row must be a multiple of 16 bytes, and under 2**30 elements");
      matrix = reinterpret_cast<const char*>(view.ref.pointer(0, {0, 0}));
      row_bytes = view.ref.stride.row * sizeof(Element), extent = view.extent;
    }
  };

  // One warp's rows of a tile.
  class Copier {
   public:
    TORCHLASS_DEVICE Copier(const Params& params, int warp, int first_row)
        : params_(params), offset_(warp * kRows * kRowBytes) {
      TORCHLASS_UNROLL
      for (int i = 0; i < picks_.kSize; ++i) {
        const int row = first_row + warp * kRows + i * kWarpSize + arch::lane_index();
        picks_[i] = row >= 0 && row < params.extent.row ? params.picks[row] : -1;
      }
    }

    // What lies outside the operand becomes zeros.
    TORCHLASS_DEVICE void start_step(int step, char* tile) const {
      const int lane = arch::lane_index(), own_row = lane / kLanesPerRow;
      const int own_col = lane % kLanesPerRow * kChunkCols, col = step * kDepth + own_col;
      const char* const first = params_.matrix + int64_t{col} * sizeof(Element);
      // The swizzle repeats after eight rows, which is two accesses.
      char* const places[] = {tile + offset_ + Layout::offset({own_row, own_col}),
                              tile + offset_ + Layout::offset({own_row + kRowsPerAccess, own_col})};
      TORCHLASS_UNROLL
      for (int row = 0; row < kRows; row += kRowsPerAccess) {
        const int pick = __shfl_sync(~0u, picks_[row / kWarpSize], row % kWarpSize + own_row);
        const char* const from = first + uint64_t{params_.row_bytes} * uint32_t(larger(pick, 0));
        char* const to = places[row / kRowsPerAccess % 2] + row / 8 * 8 * kRowBytes;
        arch::cp_async<16>(to, from, pick >= 0 && col < params_.extent.col ? 16 : 0);
      }
    }

   private:
    static constexpr int kRows = Layout::kRows / kGatheringWarps;
    static_assert(kRows % 8 == 0);

    const Params& params_;
    int offset_;
    Array<int, ceil_div(kRows, kWarpSize)> picks_;
  };

  // The thread that issues TMA has nothing to do for this operand.
  struct Stream {
    TORCHLASS_DEVICE Stream(const Params&, auto...) {}
    TORCHLASS_DEVICE int bytes() const { return 0; }
    template <bool kIsSmall, class Body>
    TORCHLASS_DEVICE void with_form(Body body) const {
      body(Layout{});
    }
    TORCHLASS_DEVICE void load(Layout, char*, arch::Mbarrier&, auto...) const {}
    TORCHLASS_DEVICE void prefetch(int, int) const {}
  };
  static TORCHLASS_DEVICE void prefetch_maps(const Params&) {}

  static TORCHLASS_DEVICE void with_layout(const Params&, auto body) { body(Layout{}); }
};

}  // namespace torchlass::tile
