#pragma once

#include "torchlass/tile/packed_tile.h"
#include "torchlass/tile/tma_loader.h"

namespace torchlass::tile {

// Loads a packed weight's tiles as they are, by TMA.
template <class Byte, int kExtent, int kDepth, Majors kMajors, int kSegments, int kStacked>
class PackedLoader : public TmaLoader<Byte, kExtent, kDepth, kMajors, kSegments, kStacked> {
  using Wide = TmaLoader<Byte, kExtent, kDepth, kMajors, kSegments, kStacked>;
  using Narrow = TmaLoader<Byte, kExtent, kDepth / 2, kMajors, kSegments, kStacked>;
  static_assert(kMajors == Majors::kK && kSegments == 1);

 public:
  using Packings = Array<Packing, kStacked>;
  using Layout = PackedTile<kExtent, kDepth>;

  struct Params : Wide::Params, PackedGroups<kStacked> {
    Params() = default;
    // A view's columns are bytes. The two loaders' Params differ only in their maps.
    Params(const typename Wide::Views& views, const Packings& packings, int sharers,
           arch::CacheHint hint)
        : Wide::Params(packings[0].format == Packing::kInt4
                           ? bit_cast<typename Wide::Params>(
                                 typename Narrow::Params(views, Major::kK, 1, hint))
                           : typename Wide::Params(views, Major::kK, 1, hint)),
          PackedGroups<kStacked>(packings, views[0].extent.row) {
      require(packings[0].depth > 0 && sharers == 1,
              "this kernel needs a packed weight, which cannot be multicast");
    }
  };

  class Stream : public Wide::Stream {
   public:
    // Consumers read the scales themselves, once the tile's first stage has come.
    TORCHLASS_DEVICE Stream(const Params& params, int share, uint16_t blocks, int batch, int mn)
        : Wide::Stream(params, share, blocks, batch, mn), is_narrow_(params.is_narrow()) {
      const int rows = smaller(kExtent, params.extent - mn);
      TORCHLASS_NO_UNROLL
      for (int i = 0; i < kStacked && rows > 0; ++i) {
        const auto scales = params.packings[i].scales.template as<const uint16_t>();
        arch::bulk_prefetch(scales.pointer(batch, {mn, 0}), 2 * rows * int(scales.stride.row));
      }
    }

    TORCHLASS_DEVICE int bytes() const { return Wide::Stream::bytes() >> is_narrow_; }

    TORCHLASS_DEVICE void load(auto form, char* stage, arch::Mbarrier& full, int, int step,
                               int) const {
      Wide::Stream::load(form, stage, full, 0, 0, step * kDepth >> is_narrow_);
    }

    TORCHLASS_DEVICE void prefetch(int, int step) const {
      Wide::Stream::prefetch(0, 0, step * kDepth >> is_narrow_);
    }

   private:
    int is_narrow_;
  };
};

}  // namespace torchlass::tile
