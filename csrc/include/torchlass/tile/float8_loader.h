#pragma once

#include "torchlass/core/float8.h"
#include "torchlass/tile/tma_loader.h"

namespace torchlass::tile {

// Loads an FP8 operand's tiles. `kScaleRows` rows share a step's scale:
//   1    a strip. Those of a tile come behind it in the stage, from a multiple of four on.
//   128  a square. Consumers read those few themselves.
//   0    steps have no scales.
template <int kScaleRows, int kExtent, int kDepth>
class Float8Loader : public TmaLoader<e4m3, kExtent, kDepth, Majors::kK, 1, 1> {
  using Values = TmaLoader<e4m3, kExtent, kDepth, Majors::kK, 1, 1>;
  static_assert(kDepth == kScaleBlock && kExtent <= 256);

 public:
  static constexpr bool kHasStrips = kScaleRows == 1;
  static constexpr int kRows = kExtent, kBytes = Values::kBytes + kHasStrips * 1024;

  struct Params : Values::Params {
    using Values::Params::Params;
    TensorRef<const float> scales;
    int rows;
    bool is_e5m2;

    void set_format(const TensorRef<const float>& given, int scale_rows, int extent, bool e5m2) {
      scales = given, rows = extent, is_e5m2 = e5m2;
      require(kScaleRows == (scales ? scale_rows : 0), "this kernel has other blocks of scales");
      require(!kHasStrips || scales.transposed_if(true).rows_aligned_to(4, 4),
              "the scales of one step must be contiguous, and start on 16 bytes");
    }
  };

  class Stream : public Values::Stream {
   public:
    TORCHLASS_DEVICE Stream(const Params& params, int share, uint16_t blocks, int batch, int mn)
        : Values::Stream(params, share, blocks, batch, mn), params_(params) {
      const int first = smaller(mn, params.rows - 1), end = smaller(first + kExtent, params.rows);
      first_ = first & ~3, strip_bytes_ = kHasStrips * 4 * (((end + 3) & ~3) - first_);
    }

    TORCHLASS_DEVICE int bytes() const { return Values::Stream::bytes() + strip_bytes_; }

    TORCHLASS_DEVICE void load(auto form, char* stage, arch::Mbarrier& full, int segment, int step,
                               int shift) const {
      Values::Stream::load(form, stage, full, segment, step, shift);
      if constexpr (kHasStrips) {
        const TensorRef<const float>& scales = params_.scales;
        arch::bulk_load(stage + Values::kBytes, scales.data + step * scales.stride.col + first_,
                        strip_bytes_, full);
      }
    }

   private:
    const Params& params_;
    int first_, strip_bytes_;
  };

  // Where a row's scale lies. `origin` is the tile's first row, or any multiple of 4 from it.
  static TORCHLASS_DEVICE int strip_offset(int origin, int row) {
    return Values::kBytes + sizeof(float) * ((origin & 3) + row);
  }

  // The format is all that differs between this operand's tiles.
  template <class Format>
  using TileOf = OperandTile<Format, kExtent, kDepth, Major::kK>;
  static TORCHLASS_DEVICE void with_layout(const Params& params, auto body) {
    if (params.is_e5m2) return body(TileOf<e5m2>{});
    body(TileOf<e4m3>{});
  }
};

// As an argument of mainloop::Loaders.
template <int kScaleRows>
struct Float8 {
  template <class, int kExtent, int kDepth, Majors, int, int>
  using Loader = Float8Loader<kScaleRows, kExtent, kDepth>;
};

}  // namespace torchlass::tile
