#pragma once

#include "torchlass/mainloop/tiling.h"
#include "torchlass/tile/float8_loader.h"

namespace torchlass::mainloop {

// For FP8 with scales for each step. A step's sums start afresh, are waited for, and are added to
// fp32 ones, times the scales. The other consumers' wgmmas must fill that gap, so all else is done
// before the wait.
template <class Config, class By>
struct BlockScaled : Tiling<Config, arch::Wgmma<e4m3, Config::Tile::kN>, 1, By> {
  using T = typename BlockScaled::Tiling;
  using LoaderA = typename T::LoaderA;
  using LoaderB = typename T::LoaderB;
  using Map = typename T::Mma::Map;
  static_assert(!T::kPingPong && T::kStacked == 1);
  static constexpr bool kTakesTurns = false;
  // The producer loads the strips of scales too, and needs more registers for that.
  static constexpr int kProducerRegisters = 56;

  // The usual formats have a loop with no branch for them.
  static TORCHLASS_DEVICE void multiply(typename T::Accumulators& d,
                                        const typename T::Params& params, typename T::Ring ring,
                                        Cursor& cursor, int steps, int warp,
                                        Consumer auto& consumer) {
    consumer.prepare_epilogue();
    if (params.a.is_e5m2 || params.b.is_e5m2) {
      run(d, ring, cursor, steps, warp, consumer,
          [&](auto body) { T::with_layouts(params, body); });
    } else {
      run(d, ring, cursor, steps, warp, consumer, [](auto body) {
        body(typename LoaderA::template TileOf<e4m3>{}, typename LoaderB::template TileOf<e4m3>{});
      });
    }
  }

 private:
  using StripMma =
      warp::MmaTensorOp<Shape<Map::kStripRows, Map::kCols, kScaleBlock>, typename T::Policy>;

  // One operand's scales for a thread, whose `kCount` rows lie in pairs, or singly, 8 apart.
  template <class Loader, int kCount, int kTogether, bool kIsAligned>
  class Strips {
   public:
    TORCHLASS_DEVICE Strips(const typename Loader::Params&, int, int, int origin, int first)
        : offset_(Loader::strip_offset(kIsAligned ? 0 : origin, first)) {}

    TORCHLASS_DEVICE void read(const char* tile, int distance, bool) {
      using Run = std::conditional_t<kIsAligned && kTogether == 2, float2, Array<float, kTogether>>;
      TORCHLASS_UNROLL
      for (int i = 0; i < kCount / kTogether; ++i) {
        const char* const at = tile + offset_ + sizeof(float) * (distance + 8 * i);
        values_[i] = bit_cast<Array<float, kTogether>>(*reinterpret_cast<const Run*>(at));
      }
    }

    TORCHLASS_DEVICE float of(int run, int in_run) const { return values_[run][in_run]; }

   private:
    int offset_;
    Array<float, kTogether> values_[kCount / kTogether];
  };

  // A tile lies within one square, whose scale is read a step ahead.
  template <class Loader>
  class Squares {
    static_assert(kScaleBlock % Loader::kRows == 0);

   public:
    TORCHLASS_DEVICE Squares(const typename Loader::Params& params, int batch, int step, int origin,
                             int)
        : next_(
              params.scales.pointer(batch, {smaller(origin, params.rows - 1) / kScaleBlock, step})),
          stride_(params.scales.stride.col) {
      request(true);
    }

    TORCHLASS_DEVICE void read(const char*, int distance, bool has_next) {
      if (distance > 0) return;
      value_ = bit_cast<float>(coming_);
      request(has_next);
    }

    TORCHLASS_DEVICE float of(int, int) const { return value_; }

   private:
    TORCHLASS_DEVICE void request(bool wanted) {
      arch::load_word_if(wanted, coming_, next_);
      next_ += stride_;
    }

    const float* next_;
    int stride_;
    uint32_t coming_ = 0;
    float value_;
  };

  // Only a group of tokens can start on any row.
  using OfRows =
      std::conditional_t<LoaderA::kHasStrips, Strips<LoaderA, 2, 1, false>, Squares<LoaderA>>;
  using OfCols =
      std::conditional_t<LoaderB::kHasStrips, Strips<LoaderB, Map::kCols / 4, 2, !T::kSwap>,
                         Squares<LoaderB>>;

  static TORCHLASS_DEVICE void run(typename T::Accumulators& d, typename T::Ring ring,
                                   Cursor& cursor, int steps, int warp, auto& consumer,
                                   auto with_formats) {
    const int release_to = consumer.rank_to_release(), first_step = consumer.tile().first_step;
    const auto target = consumer.tile().target;
    const int batch = Config::Window::vector_plane(target.batch);
    const Coord own = Map::coord(arch::lane_index(), 0) +
                      Coord{T::first_row(warp) + warp % arch::kWarpgroupWarps * Map::kStripRows, 0};
    OfRows of_rows(consumer.tile().operands.a, batch, first_step, target.origin.row, own.row);
    OfCols of_cols(consumer.tile().operands.b, batch, first_step, target.origin.col, own.col);
    typename StripMma::Accumulators part;
    int previous = -1;
    d = {};
    TORCHLASS_NO_UNROLL
    do {
      const char* const stage = ring.stage(cursor);
      TORCHLASS_UNROLL
      for (int strip = 0; strip < Map::kStrips; ++strip) {
        const int distance = strip * Map::kStripDelta;
        with_formats([&]<class TileA, class TileB>(TileA, TileB) {
          const uint32_t a = arch::shared_address(stage);
          StripMma::template multiply_async<TileA, TileB>(
              part, a + (T::first_row(warp) + distance) * kScaleBlock, a + LoaderA::kBytes, false);
        });
        of_rows.read(stage, distance, steps > 1);
        if (strip == 0) {
          of_cols.read(stage + LoaderA::kBytes, 0, steps > 1);
          // Those wgmmas overwrite what the last step's scales met, so their loads are over by now.
          if (previous >= 0) ring.release(previous, release_to);
        }
        if (strip == Map::kStrips - 1) {
          previous = cursor.stage;
          ring.advance(cursor);
          if (steps > 1) ring.wait_full(cursor);
        }
        arch::wgmma_wait<0>();
        arch::pin_registers<Map::kStripRegisters>(&part[0]);
        TORCHLASS_UNROLL
        for (int i = 0; i < part.kSize; ++i) {
          float& sum = d[strip * part.kSize + i];
          sum = fmaf(part[i], of_rows.of(i / 2 % 2, 0) * of_cols.of(i / 4, i % 2), sum);
        }
      }
    } while (--steps > 0);
    // No wgmma follows, so the last scales' loads may still be under way.
    arch::fence_async_proxy();
    __syncwarp();
    ring.release(previous, release_to);
  }
};

}  // namespace torchlass::mainloop
