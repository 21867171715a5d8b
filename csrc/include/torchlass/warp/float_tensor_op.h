// One warp's product of float32 tiles: on FMA units, in TF32, or in bfloat16 pieces.
//
// Tensor cores truncate their sums, which over a long K would cost several bits. So pieces are
// summed from zero over a short stretch, and an ordinary, rounded addition adds that to the total.
#pragma once

#include "torchlass/arch/fma.h"
#include "torchlass/warp/float_fragments.h"
#include "torchlass/warp/mma_tensor_op.h"

namespace torchlass::warp {

// Makes a float32 Operator of a bfloat16 one. `kSwapped` says that A is the caller's B, so that the
// products can keep one order, and the result its bits.
template <class Operator, bool kSwapped = false>
struct InPieces : Operator {};

// The three portable forms read both operands from shared tiles, which for FMA are K-major.
// `origin` is the warp's first row of A and of B.

template <class WarpShape, class Policy>
struct MmaTensorOp<WarpShape, Policy, arch::Fma> {
  using Map = FragmentMap<WarpShape, Policy>;

  template <class TileA, class TileB>
  static TORCHLASS_DEVICE void multiply(float* d, const char* a, const char* b, Coord origin, int k,
                                        int lane) {
    TORCHLASS_UNROLL
    for (int i = 0; i < Map::Accumulators::kSize; ++i) {
      // Rows that are eight apart have the same swizzle, and K's part of it is an XOR.
      const Coord first = Map::coord(lane, i % 2), rest = Map::coord(0, i - i % 2);
      const auto read = [&]<class Tile>(Tile, const char* tile, int first, int rest) {
        static_assert((Tile::kRows & (Tile::kRows - 1)) == 0);
        return *reinterpret_cast<const float4*>(
            tile + (Tile::offset({first, 0}) ^ Tile::offset({0, k})) + Tile::offset({rest, 0}));
      };
      arch::Fma::mma(d[i], read(TileA{}, a, origin.row + first.row, rest.row),
                     read(TileB{}, b, origin.col + first.col, rest.col));
    }
  }
};

// Calls `multiply(accumulators, a, b, half)` for each 16x8 fragment. A block of B covers two.
template <class Map, class ReadA, class ReadB, class Multiply>
TORCHLASS_DEVICE void for_each_fragment(float* d, ReadA read_a, ReadB read_b, Multiply multiply) {
  Array<decltype(read_b(0)), Map::kCols / 16> b;
  TORCHLASS_UNROLL
  for (int j = 0; j < b.kSize; ++j) b[j] = read_b(16 * j);
  TORCHLASS_UNROLL
  for (int i = 0; i < Map::kStrips; ++i) {
    const auto a = read_a(i * Map::kStripDelta);
    TORCHLASS_UNROLL
    for (int j = 0; j < 2 * b.kSize; ++j)
      multiply(d + i * Map::kStripRegisters + 4 * j, a, b[j / 2], j % 2);
  }
}

template <class WarpShape, class Policy>
struct MmaTensorOp<WarpShape, Policy, arch::MmaSync<tfloat32>> {
  using Map = FragmentMap<WarpShape, Policy>;

  template <class TileA, class TileB>
  static TORCHLASS_DEVICE void multiply(float* d, const char* a, const char* b, Coord origin, int k,
                                        int lane) {
    const auto rounded = [](arch::Matrices<4> block) {
      TORCHLASS_UNROLL
      for (int i = 0; i < block.kSize; ++i) block[i] = arch::round_to_tf32(block[i]);
      return block;
    };
    for_each_fragment<Map>(
        d, [&](int row) { return rounded(read_floats<TileA>(a, origin.row + row, k, lane)); },
        [&](int col) { return rounded(read_floats<TileB>(b, origin.col + col, k, lane)); },
        [](float* sums, const auto& left, const auto& right, int half) {
          const uint32_t column[] = {right[half], right[half + 2]};
          Policy::Operator::mma(sums, &left[0], column);
        });
  }
};

template <class WarpShape, class Policy>
struct MmaTensorOp<WarpShape, Policy, InPieces<arch::MmaSync<bfloat16>>> {
  using Map = FragmentMap<WarpShape, Policy>;

  template <class TileA, class TileB>
  static TORCHLASS_DEVICE void multiply(float* d, const char* a, const char* b, Coord origin, int k,
                                        int lane) {
    // Blocks have the same swizzle, so their distance is a constant that the load can hold.
    const auto read = [&]<class Tile>(Tile, const char* tile, int first, int distance) {
      static_assert(!Tile::kTransposed);
      return split_block(read_scaled<Tile>(tile + Tile::offset({distance, 0}), first, k, lane));
    };
    for_each_fragment<Map>(
        d, [&](int row) { return read(TileA{}, a, origin.row, row); },
        [&](int col) { return read(TileB{}, b, origin.col, col); },
        [](float* total, const auto& left, const auto& right, int half) {
          float sums[4] = {};
          for_each_product([&](int of_a, int of_b, bool) {
            const uint32_t column[] = {right[of_b][half], right[of_b][half + 2]};
            Policy::Operator::mma(sums, &left[of_a][0], column);
          });
          TORCHLASS_UNROLL
          for (int i = 0; i < 4; ++i) total[i] = fmaf(sums[i], kProductUnscale, total[i]);
        });
  }
};

// The two wgmma forms take A through registers, so it may have either major and is never copied. B
// is K-major. `read` takes a stage's strip of A, and `multiply` adds its product to the strip `d`.
// That calls `before` and `after` around queueing its wgmmas, and then waits for them.

template <class Operator>
struct ThroughRegisters : Operator {};

template <class WarpShape, class Policy, int kN>
struct MmaTensorOp<WarpShape, Policy, ThroughRegisters<arch::Wgmma<tfloat32, kN>>> {
  using Map = FragmentMap<WarpShape, Policy>;
  using Accumulators = typename Map::Accumulators;

  using Strip = Array<arch::Matrices<4>, WarpShape::kK / 8>;

  // TMA has rounded the values.
  template <class TileA>
  static TORCHLASS_DEVICE Strip read(const char* tile_a, int row, int lane) {
    Strip a;
    TORCHLASS_UNROLL
    for (int i = 0; i < a.kSize; ++i) {
      a[i] = read_floats<TileA>(tile_a, row, 8 * i, lane);
      arch::pin_registers(a[i]);
    }
    return a;
  }

  template <class TileB>
  static TORCHLASS_DEVICE void multiply(float* d, Strip a, uint32_t b, auto before, auto after) {
    const Descriptor<TileB> first_b(b);
    before();
    arch::wgmma_fence();
    TORCHLASS_UNROLL
    for (int i = 0; i < a.kSize; ++i)
      Policy::Operator::mma_from_registers(d, &a[i][0], first_b.at(0, 8 * i), true);
    arch::wgmma_commit();
    after();
    arch::wgmma_wait<0>();
    arch::pin_registers<Map::kStripRegisters>(d);
  }
};

// A row of B's tile holds each piece's stretch of K in turn.
template <class WarpShape, class Policy, int kN, bool kSwapped>
struct MmaTensorOp<WarpShape, Policy, InPieces<arch::Wgmma<bfloat16, kN>, kSwapped>> {
  using Map = FragmentMap<WarpShape, Policy>;
  using Accumulators = typename Map::Accumulators;

  using Strip = Array<ScaledBlock, WarpShape::kK / 16>;

  template <class TileA>
  static TORCHLASS_DEVICE Strip read(const char* tile_a, int row, int lane) {
    Strip a;
    TORCHLASS_UNROLL
    for (int i = 0; i < a.kSize; ++i) a[i] = read_scaled<TileA>(tile_a, row, 16 * i, lane);
    TORCHLASS_UNROLL
    for (int i = 0; i < 2 * a.kSize; ++i) arch::pin_registers(a[i / 2][i % 2]);
    return a;
  }

  template <class TileB>
  static TORCHLASS_DEVICE void multiply(float* d, Strip floats, uint32_t b, auto before,
                                        auto after) {
    Array<Array<arch::Matrices<4>, kPieces>, WarpShape::kK / 16> a;
    TORCHLASS_UNROLL
    for (int i = 0; i < a.kSize; ++i) a[i] = split_block(floats[i]);
    TORCHLASS_UNROLL
    for (int i = 0; i < a.kSize * kPieces; ++i) arch::pin_registers(a[i / kPieces][i % kPieces]);

    const Descriptor<TileB> first_b(b);
    float sums[Map::kStripRegisters];
    before();
    arch::wgmma_fence();
    for_each_product([&](int left, int right, bool is_first) {
      const int of_a = kSwapped ? right : left, of_b = kSwapped ? left : right;
      TORCHLASS_UNROLL
      for (int i = 0; i < a.kSize; ++i) {
        Policy::Operator::mma_from_registers(
            sums, &a[i][of_a][0], first_b.at(0, of_b * WarpShape::kK + 16 * i), !is_first || i > 0);
      }
    });
    arch::wgmma_commit();
    after();
    arch::wgmma_wait<0>();
    arch::pin_registers<Map::kStripRegisters>(sums);
    TORCHLASS_UNROLL
    for (int i = 0; i < Map::kStripRegisters; ++i) d[i] = fmaf(sums[i], kProductUnscale, d[i]);
  }
};

}  // namespace torchlass::warp
