#pragma once

#include "torchlass/arch/tma.h"
#include "torchlass/tile/shared_tile.h"
#include "torchlass/tile/tensor_map.h"

namespace torchlass::tile {

// Loads an operand's tiles by TMA, in either major. Blocks of a cluster that need the same tile
// each fetch a share of its rows and multicast it to the rest.
template <class Element, int kExtent, int kDepth>
class TmaLoader {
 public:
  template <Major kMajor>
  using Tile = OperandTile<Element, kExtent, kDepth, kMajor>;
  static constexpr int kBytes = Tile<Major::kK>::kBytes;
  // The narrowest swizzle is 16 elements.
  static constexpr bool kHasMNMajor = kExtent % 16 == 0;

  struct Params {
    CUtensorMap map;
    arch::CacheHint hint;
    Major major;
    int share_rows;
    bool batched;

    // `view` is MN by K, whatever its major.
    Params(const TensorView<const Element>& view, Major major, int sharers, arch::CacheHint hint)
        : hint(hint),
          major(major),
          share_rows((major == Major::kK ? kExtent : kDepth) / sharers),
          batched(view.ref.stride.batch != 0) {
      require(major == Major::kK || kHasMNMajor, "this tile takes K-major operands only");
      require(share_rows % 8 == 0, "a multicast share must be a multiple of 8 rows");
      with_tile(major, [&]<class Layout>(Layout) {
        map = make_tensor_map<Layout>(view.transposed_if(Layout::kTransposed), share_rows);
      });
    }
  };

  // `share` is this block's place among `blocks`, the cluster ranks that want the same tile.
  TORCHLASS_DEVICE TmaLoader(const Params& params, int share, uint16_t blocks)
      : params_(params), first_row_(share * params.share_rows), blocks_(blocks) {}

  template <class Layout>
  TORCHLASS_DEVICE void load(char* stage, arch::Mbarrier& full, int batch, int mn, int k) const {
    for_each_box<Layout>(batch, mn, k, [&](int plane, Coord at, int offset) {
      if (blocks_ & (blocks_ - 1)) {
        arch::tma_load_multicast(stage + offset, params_.map, plane, at, full, params_.hint,
                                 blocks_);
      } else {
        arch::tma_load(stage + offset, params_.map, plane, at, full, params_.hint);
      }
    });
  }

  template <class Layout>
  TORCHLASS_DEVICE void prefetch(int batch, int mn, int k) const {
    for_each_box<Layout>(batch, mn, k, [&](int plane, Coord at, int) {
      arch::tma_prefetch(params_.map, plane, at, params_.hint);
    });
  }

  // Calls `body` with the tile layout of a major that is known only at run time.
#pragma nv_exec_check_disable
  template <class Body>
  static TORCHLASS_HOST_DEVICE void with_tile(Major major, Body body) {
    if constexpr (kHasMNMajor) {
      if (major == Major::kMN) return body(Tile<Major::kMN>{});
    }
    body(Tile<Major::kK>{});
  }

 private:
  template <class Layout, class Body>
  TORCHLASS_DEVICE void for_each_box(int batch, int mn, int k, Body body) const {
    TORCHLASS_UNROLL
    for (int box = 0; box < Layout::kBoxes; ++box) {
      body(params_.batched ? batch : 0,
           Layout::stored_at(mn, k) + Coord{first_row_, box * Layout::kBoxCols},
           box * Layout::kBoxBytes + first_row_ * Layout::Swizzle::kBytes);
    }
  }

  const Params& params_;
  int first_row_;
  uint16_t blocks_;
};

}  // namespace torchlass::tile
