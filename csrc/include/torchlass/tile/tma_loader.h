#pragma once

#include <climits>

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
//
// The operand may be `kSegments` tensors, each with its own depth, which are loaded one after the
// other. Each may be `kStacked` K-major ones in a stage, which wgmma then reads as one tile.
template <class Element_, int kExtent, int kDepth, Majors kMajors, int kSegments, int kStacked>
class TmaLoader {
  static constexpr int kTensors = kSegments * kStacked;
  // The narrowest swizzle is 16 elements.
  static_assert(kMajors == Majors::kK || (kExtent % 16 == 0 && kStacked == 1));

 public:
  using Element = Element_;
  template <Major kMajor>
  using Tile = OperandTile<Element, kStacked * kExtent, kDepth, kMajor>;
  using Views = Array<TensorView<const Element>, kTensors>;
  static constexpr int kBytes = Tile<Major::kK>::kBytes;
  static constexpr int kGatheringWarps = 0;

  struct Params {
    // A K-major operand's last rows, if they are fewer than a share, have a map with a shorter box.
    CUtensorMap map[kTensors], edge_map[kTensors];
    arch::CacheHint hint;
    Major major;
    int extent, sharers, share_rows, edge_rows, tensors = 0;
    bool batched;

    Params() = default;
    // A view is MN by K, whatever its major.
    Params(const Views& views, Major major, int sharers, arch::CacheHint hint,
           bool has_any_origin = false)
        : hint(hint),
          major(major),
          extent(has_any_origin ? INT_MAX - 2 * kExtent : views[0].extent.row),
          sharers(sharers),
          share_rows((major == Major::kK ? kExtent : kDepth) / sharers),
          edge_rows(major == Major::kK && !has_any_origin ? (extent - 1) % share_rows + 1
                                                          : share_rows),
          batched(views[0].ref.stride.batch != 0) {
      require(kMajors != (major == Major::kK ? Majors::kMN : Majors::kK),
              "this kernel is not built for that operand layout");
      require(share_rows % 8 == 0, "a multicast share must be a multiple of 8 rows");
      with_tile(major, [&]<class Layout>(Layout) {
        for (int i = 0; i < kTensors; ++i) {
          // A segment that is left out has no depth.
          if (i >= kStacked && views[i].extent.col == 0) {
            map[i] = map[0], edge_map[i] = edge_map[0];
            continue;
          }
          tensors = i + 1;
          const auto stored = views[i].transposed_if(Layout::kTransposed);
          map[i] = edge_map[i] = make_tensor_map<Layout>(stored, edge_rows);
          if (edge_rows != share_rows && extent > share_rows)
            map[i] = make_tensor_map<Layout>(stored, share_rows);
        }
      });
    }
  };

  static TORCHLASS_DEVICE void prefetch_maps(const Params& params) {
    TORCHLASS_UNROLL
    for (int i = 0; i < kTensors; ++i) {
      if (i >= kStacked && i >= params.tensors) break;
      arch::prefetch_tensor_map(params.map[i]);
      arch::prefetch_tensor_map(params.edge_map[i]);
    }
  }

  // Loads the tiles that start at row `mn`. `share` is this block's place among `blocks`, the
  // cluster ranks that want the same ones.
  class Stream {
    // The operand's layout, and whether it is multicast: a constant wherever it is inlined.
    template <class Layout>
    struct Form {
      bool is_multicast;
    };

   public:
    TORCHLASS_DEVICE Stream(const Params& params, int share, uint16_t blocks, int batch, int mn)
        : params_(params),
          maps_(params.map),
          batch_(params.batched ? batch : 0),
          first_row_(share * params.share_rows),
          blocks_(blocks) {
      // Even a share wholly past the edge loads something, which keeps a cluster's blocks in step.
      with_tile(params.major, [&]<class Layout>(Layout) {
        if constexpr (Layout::kTransposed) {
          mn_ = mn < params.extent ? mn : 0;
          boxes_ = larger(
              1, smaller(ceil_div(params.extent - mn, int{Layout::kBoxCols}), int{Layout::kBoxes}));
          bytes_ = boxes_ * Layout::kBoxBytes;
        } else {
          const int edge = params.extent - params.edge_rows;
          mn_ = smaller(mn + first_row_, edge);
          if (mn_ == edge) maps_ = params.edge_map;
          TORCHLASS_NO_UNROLL
          for (int row = mn; row < mn + kExtent; row += params.share_rows)
            bytes_ +=
                (row < edge ? params.share_rows : params.edge_rows) * kDepth * sizeof(Element);
        }
      });
    }

    // What one stage receives from all the sharers together.
    TORCHLASS_DEVICE int bytes() const { return kStacked * bytes_; }

    // Calls `body` with the Form that `load` takes. A multicast to one block would be slow, so
    // `load` has two instructions. A small tile chooses here, as it has no time to at every step.
    template <bool kIsSmall, class Body>
    TORCHLASS_DEVICE void with_form(Body body) const {
      with_tile(params_.major, [&]<class Layout>(Layout) {
        if constexpr (!kIsSmall) {
          body(Form<Layout>{params_.sharers > 1});
        } else if (params_.sharers > 1) {
          body(Form<Layout>{true});
        } else {
          body(Form<Layout>{false});
        }
      });
    }

    template <class Layout>
    TORCHLASS_DEVICE void load(Form<Layout> form, char* stage, arch::Mbarrier& full, int segment,
                               int step, int shift) const {
      if (form.is_multicast) {
        for_each_box<Layout>(segment, step * kDepth + shift,
                             [&](const CUtensorMap& map, Coord at, int offset) {
                               arch::tma_load_multicast(stage + offset, map, batch_, at, full,
                                                        params_.hint, blocks_);
                             });
      } else {
        for_each_box<Layout>(segment, step * kDepth + shift,
                             [&](const CUtensorMap& map, Coord at, int offset) {
                               arch::tma_load(stage + offset, map, batch_, at, full, params_.hint);
                             });
      }
    }

    TORCHLASS_DEVICE void prefetch(int segment, int step, int shift = 0) const {
      with_tile(params_.major, [&]<class Layout>(Layout) {
        for_each_box<Layout>(
            segment, step * kDepth + shift,
            [&](const CUtensorMap& map, Coord at, int) { arch::tma_prefetch(map, batch_, at); });
      });
    }

   private:
    template <class Layout, class Body>
    TORCHLASS_DEVICE void for_each_box(int segment, int k, Body body) const {
      // Unrolling many narrow boxes would spill the producer's few registers.
#pragma unroll(Layout::kBoxes <= 4 ? Layout::kBoxes : 1)
      for (int box = 0; box < Layout::kBoxes; ++box) {
        if (Layout::kTransposed && box > 0 && box >= boxes_) break;
        const Coord at = Layout::kTransposed ? Coord{k + first_row_, mn_ + box * Layout::kBoxCols}
                                             : Coord{mn_, k + box * Layout::kBoxCols};
        TORCHLASS_UNROLL
        for (int i = 0; i < kStacked; ++i) {
          body(maps_[segment * kStacked + i], at,
               box * Layout::kBoxBytes + (i * kExtent + first_row_) * Layout::Swizzle::kBytes);
        }
      }
    }

    const Params& params_;
    const CUtensorMap* maps_;
    int batch_, first_row_, mn_, boxes_ = 1, bytes_ = 0;
    uint16_t blocks_;
  };

  static TORCHLASS_DEVICE void with_layout(const Params& params, auto body) {
    with_tile(params.major, body);
  }

  // Calls `body` with the tile layout of a major that is known only at run time.
#pragma nv_exec_check_disable
  template <class Body>
  static TORCHLASS_HOST_DEVICE void with_tile(Major major, Body body) {
    if constexpr (kMajors != Majors::kK) {
      if (kMajors == Majors::kMN || major == Major::kMN) return body(Tile<Major::kMN>{});
    }
    if constexpr (kMajors != Majors::kMN) body(Tile<Major::kK>{});
  }
};

}  // namespace torchlass::tile
