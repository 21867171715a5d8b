#pragma once

#include "torchlass/arch/tma.h"
#include "torchlass/tile/shared_tile.h"
#include "torchlass/tile/tensor_map.h"

namespace torchlass::tile {

// Loads an operand's tiles by TMA, in either major. Blocks of a cluster that need the same tile
// each fetch a share of its rows and multicast it to the rest.
//
// TMA fills what lies past an edge with zeros, which K relies on, but it does so several times more
// slowly than it loads. So along M and N such rows are left out. Whatever the stage held there
// reaches only outputs that are never stored.
template <class Element, int kExtent, int kDepth>
class TmaLoader {
 public:
  template <Major kMajor>
  using Tile = OperandTile<Element, kExtent, kDepth, kMajor>;
  static constexpr int kBytes = Tile<Major::kK>::kBytes;
  // The narrowest swizzle is 16 elements.
  static constexpr bool kHasMNMajor = kExtent % 16 == 0;

  struct Params {
    // A K-major operand's last rows, if they are fewer than a share, have a map with a shorter box.
    CUtensorMap map, edge_map;
    arch::CacheHint hint;
    Major major;
    int extent, sharers, share_rows, edge_rows;
    bool batched;

    // `view` is MN by K, whatever its major.
    Params(const TensorView<const Element>& view, Major major, int sharers, arch::CacheHint hint)
        : hint(hint),
          major(major),
          extent(view.extent.row),
          sharers(sharers),
          share_rows((major == Major::kK ? kExtent : kDepth) / sharers),
          edge_rows(major == Major::kK ? (extent - 1) % share_rows + 1 : share_rows),
          batched(view.ref.stride.batch != 0) {
      require(major == Major::kK || kHasMNMajor, "this tile takes K-major operands only");
      require(share_rows % 8 == 0, "a multicast share must be a multiple of 8 rows");
      with_tile(major, [&]<class Layout>(Layout) {
        const auto stored = view.transposed_if(Layout::kTransposed);
        map = edge_map = make_tensor_map<Layout>(stored, edge_rows);
        if (edge_rows != share_rows && extent > share_rows)
          map = make_tensor_map<Layout>(stored, share_rows);
      });
    }
  };

  static TORCHLASS_DEVICE void prefetch_maps(const Params& params) {
    arch::prefetch_tensor_map(params.map);
    arch::prefetch_tensor_map(params.edge_map);
  }

  // Loads the tiles that start at row `mn`. `share` is this block's place among `blocks`, the
  // cluster ranks that want the same ones.
  template <class Layout>
  class Stream {
   public:
    TORCHLASS_DEVICE Stream(const Params& params, int share, uint16_t blocks, int batch, int mn)
        : params_(params),
          map_(&params.map),
          batch_(params.batched ? batch : 0),
          first_row_(share * params.share_rows),
          blocks_(blocks) {
      // Even a share wholly past the edge loads something, which keeps a cluster's blocks in step.
      if constexpr (Layout::kTransposed) {
        mn_ = mn < params.extent ? mn : 0;
        boxes_ = larger(
            1, smaller(ceil_div(params.extent - mn, int{Layout::kBoxCols}), int{Layout::kBoxes}));
        bytes_ = boxes_ * Layout::kBoxBytes;
      } else {
        const int edge = params.extent - params.edge_rows;
        mn_ = smaller(mn + first_row_, edge);
        if (mn_ == edge) map_ = &params.edge_map;
        TORCHLASS_NO_UNROLL
        for (int row = mn; row < mn + kExtent; row += params.share_rows) {
          bytes_ += (row < edge ? params.share_rows : params.edge_rows) * Layout::Swizzle::kBytes;
        }
      }
    }

    // What one stage receives from all the sharers together.
    TORCHLASS_DEVICE int bytes() const { return bytes_; }

    TORCHLASS_DEVICE void load(char* stage, arch::Mbarrier& full, int k) const {
      for_each_box(k, [&](Coord at, int offset) {
        if (params_.sharers > 1) {
          arch::tma_load_multicast(stage + offset, *map_, batch_, at, full, params_.hint, blocks_);
        } else {
          arch::tma_load(stage + offset, *map_, batch_, at, full, params_.hint);
        }
      });
    }

    TORCHLASS_DEVICE void prefetch(int k) const {
      for_each_box(k, [&](Coord at, int) { arch::tma_prefetch(*map_, batch_, at); });
    }

   private:
    template <class Body>
    TORCHLASS_DEVICE void for_each_box(int k, Body body) const {
      // Unrolling many narrow boxes would spill the producer's few registers.
#pragma unroll(Layout::kBoxes <= 4 ? Layout::kBoxes : 1)
      for (int box = 0; box < Layout::kBoxes; ++box) {
        if (box > 0 && box >= boxes_) break;
        body(Layout::kTransposed ? Coord{k + first_row_, mn_ + box * Layout::kBoxCols}
                                 : Coord{mn_, k},
             box * Layout::kBoxBytes + first_row_ * Layout::Swizzle::kBytes);
      }
    }

    const Params& params_;
    const CUtensorMap* map_;
    int batch_, first_row_, mn_, boxes_ = 1, bytes_ = 0;
    uint16_t blocks_;
  };

  // Calls `body` with the tile layout of a major that is known only at run time.
#pragma nv_exec_check_disable
  template <class Body>
  static TORCHLASS_HOST_DEVICE void with_tile(Major major, Body body) {
    if constexpr (kHasMNMajor) {
      if (major == Major::kMN) return body(Tile<Major::kMN>{});
    }
    body(Tile<Major::kK>{});
  }
};

}  // namespace torchlass::tile
