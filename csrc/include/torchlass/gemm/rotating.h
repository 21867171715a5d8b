// An Epilogue policy for Q, K and V, which applies RoPE and the heads' RMSNorm. No functor could,
// since a value's partner lies half a head away, and the norm needs the whole head.
//
// A quad of lanes holds a row of the tile. It trades values until each lane has packs of eight
// neighbours. Angles and results then move as whole sectors, with no shared memory.
#pragma once

#include "torchlass/epilogue/persistent.h"
#include "torchlass/launch/arguments.h"
#include "torchlass/pass/pack.h"

namespace torchlass::gemm {

// Config gives Op, which has one store and a bias.
template <class Config, class Map, class Angle>
class Rotating {
  using Element = typename Config::Op::Stores::template At<0>;
  using Pack = pass::Pack<Element>;
  static constexpr int kQuad = 4, kSpan = kQuad * pass::kPackWidth;
  // A lane's part of one row: a pack of every `kSpan` columns.
  using Row = Array<pass::Floats, Map::kCols / kSpan>;
  // Beside float32 angles, the norm is quicker in a pass.
  static constexpr bool kHasNorm = std::is_same_v<Angle, Element>;
  static_assert(!Config::kSwap && Config::kPingPong);

 public:
  using Barriers = epilogue::SourceBarriers;
  static constexpr bool kWantsRegisters = true;
  static constexpr Coord kReductionSpan{Map::kStripRows, Map::kCols};

  struct Params {
    OutputRotation rotation;
    pass::Rows output, bias;
    Coord extent;
    Divisor positions;

    Params() = default;
    explicit Params(const Arguments& args)
        : rotation(args.rotation),
          output{args.epilogue.outputs[0].data, {}, {args.epilogue.outputs[0].stride.row}},
          bias{const_cast<void*>(args.epilogue.row_vectors[0].data)},
          extent(args.epilogue.extent),
          positions(rotation.positions) {
      const int width = rotation.width;
      require(args.epilogue.outputs[0].rows_aligned_to(8, 2) && extent.col % 8 == 0,
              "a rotating kernel needs aligned outputs");
      require(!width || (width % (2 * kSpan) == 0 && Map::kCols % width == 0),
              "this tile does not hold whole heads");
      require(kHasNorm || !rotation.weight, "this kernel has no norm");
    }
    int warp_bytes() const { return 0; }
    bool shares_slots_with(const Params&) const { return true; }
  };

  TORCHLASS_DEVICE Rotating(const Params* segments, char*, Barriers*, int) : segments_(segments) {}

  TORCHLASS_DEVICE void prefetch(epilogue::Target, bool) const {}
  TORCHLASS_DEVICE void request_sources(epilogue::Target) const {}
  TORCHLASS_DEVICE void after_step(int) const {}
  TORCHLASS_DEVICE void finish() const {}

  // Rows share one copy of the code.
  TORCHLASS_DEVICE void run(const typename Map::Accumulators& d, epilogue::Target to, bool) const {
    const Params& params = segments_[to.segment];
    const int lane = arch::lane_index();
    Array<Row, 2 * Map::kStrips> rows;
    TORCHLASS_UNROLL
    for (int reg = 0; reg < d.kSize; ++reg) {
      const int i = reg % Map::kStripRegisters;
      rows[reg / Map::kStripRegisters * 2 + i / 2 % 2][i / 16][i / 4 % 4 * 2 + i % 2] = d[reg];
    }
    TORCHLASS_NO_UNROLL
    for (int i = 0; i < rows.kSize; ++i) {
      const Coord at{i / 2 * Map::kStripDelta + i % 2 * 8 + lane / kQuad,
                     lane % kQuad * pass::kPackWidth};
      RowLane{params, rows[0], to.origin + at, at.col}.run();
      TORCHLASS_UNROLL
      for (int j = 1; j < rows.kSize; ++j) rows[j - 1] = rows[j];
    }
  }

 private:
  struct RowLane {
    const Params& params;
    Row x;
    // Of its first pack: in the output, and in a head.
    Coord at;
    int col;

    template <int kWidth = 2 * kSpan>
    TORCHLASS_DEVICE void run() {
      if constexpr (kWidth > Map::kCols) {
        gather();
        store(params.output);
      } else if (params.rotation.width != kWidth) {
        run<2 * kWidth>();
      } else {
        rotate<kWidth / kSpan>();
      }
    }

    // `kPacks` make a lane's part of a head.
    template <int kPacks>
    TORCHLASS_DEVICE void rotate() {
      constexpr int kHalf = kPacks / 2, kAtOnce = smaller(kHalf, 2);
      const OutputRotation& rotation = params.rotation;
      const int position = params.positions.divide(at.row).remainder;
      // By pair of packs, by half of the head, and then cos and sin.
      pass::Pack<Angle> angles[kAtOnce][2][2];
      const auto request = [&](int pair) {
        TORCHLASS_UNROLL
        for (int i = 0; i < 4; ++i) {
          const pass::Rows& from = i % 2 ? rotation.sin : rotation.cos;
          angles[pair % kAtOnce][i / 2][i % 2].load(
              from, from.offset(position) + col + (pair + i / 2 * kHalf) * kSpan);
        }
      };
      TORCHLASS_UNROLL
      for (int pair = 0; pair < kAtOnce; ++pair) request(pair);
      gather();
      if (kHasNorm && rotation.weight) {
        if (rotation.unrotated) store(rotation.unrotated);
        normalize<kPacks>();
      }

      TORCHLASS_UNROLL
      for (int pair = 0; pair < kHalf; ++pair) {
        const auto& [low, high] = angles[pair % kAtOnce];
        const pass::Floats low_cos = low[0].widen({}), low_sin = low[1].widen({}),
                           high_cos = high[0].widen({}), high_sin = high[1].widen({});
        if (pair + kAtOnce < kHalf) request(pair + kAtOnce);
        TORCHLASS_UNROLL
        for (int pack = pair; pack < x.kSize; pack += kPacks) {
          TORCHLASS_UNROLL
          for (int i = 0; i < pass::kPackWidth; ++i) {
            const float a = x[pack][i], b = x[pack + kHalf][i];
            x[pack][i] = fmaf(a, low_cos[i], -b * low_sin[i]);
            x[pack + kHalf][i] = fmaf(b, high_cos[i], a * high_sin[i]);
          }
        }
      }
      store(params.output);
    }

    template <int kPacks>
    TORCHLASS_DEVICE void normalize() {
      const OutputRotation& rotation = params.rotation;
      TORCHLASS_UNROLL
      for (int first = 0; first < x.kSize; first += kPacks) {
        pass::Floats squares{};
        TORCHLASS_UNROLL
        for (int i = 0; i < kPacks * pass::kPackWidth; ++i) {
          const float value = x[first + i / pass::kPackWidth][i % pass::kPackWidth];
          squares[i % kQuad] = fmaf(value, value, squares[i % kQuad]);
        }
        float sum = squares[0] + squares[1] + (squares[2] + squares[3]);
        TORCHLASS_UNROLL
        for (int bit = 1; bit < kQuad; bit *= 2) sum += __shfl_xor_sync(~0u, sum, bit);
        const float scale = rsqrtf(sum / (kPacks * kSpan) + rotation.epsilon);
        TORCHLASS_UNROLL
        for (int pack = 0; pack < kPacks; ++pack) {
          const pass::Floats weights = Pack::read(rotation.weight, col + pack * kSpan);
          TORCHLASS_UNROLL
          for (int i = 0; i < pass::kPackWidth; ++i)
            x[first + pack][i] *= scale * (weights[i] + rotation.weight_offset);
        }
      }
    }

    // Transposes the quad's pairs of values, and adds the bias.
    TORCHLASS_DEVICE void gather() {
      TORCHLASS_UNROLL
      for (int step = 0; step < 2 * x.kSize; ++step) {
        const int distance = 2 << step / x.kSize;
        const bool is_upper = col / pass::kPackWidth & distance / 2;
        pass::Floats& values = x[step % x.kSize];
        TORCHLASS_UNROLL
        for (int i = 0; i < pass::kPackWidth; ++i) {
          if (i & distance) continue;
          const float lower = values[i], upper = values[i + distance];
          const float other = __shfl_xor_sync(~0u, is_upper ? lower : upper, distance / 2);
          values[i] = is_upper ? other : lower, values[i + distance] = is_upper ? upper : other;
        }
      }
      if (!params.bias) return;
      TORCHLASS_UNROLL
      for (int pack = 0; pack < x.kSize; ++pack) {
        const int first = at.col + pack * kSpan;
        const pass::Floats bias = Pack::read(params.bias, first, first < params.extent.col);
        TORCHLASS_UNROLL
        for (int i = 0; i < pass::kPackWidth; ++i) x[pack][i] += bias[i];
      }
    }

    TORCHLASS_DEVICE void store(const pass::Rows& to) const {
      const int64_t start = to.offset(at.row) + at.col;
      const int cols = at.row < params.extent.row ? params.extent.col - at.col : 0;
      TORCHLASS_UNROLL
      for (int pack = 0; pack < x.kSize; ++pack) {
        if (pack * kSpan < cols) Pack::write(to, start + pack * kSpan, x[pack]);
      }
    }
  };

  const Params* segments_;
};

}  // namespace torchlass::gemm
