// One warp's matrix product over shared tiles, for each of the two tensor-core instructions.
#pragma once

#include "torchlass/arch/memory.h"
#include "torchlass/arch/mma.h"
#include "torchlass/arch/wgmma.h"
#include "torchlass/warp/descriptor.h"
#include "torchlass/warp/policy.h"

namespace torchlass::warp {

template <class WarpShape, class Policy, class Operator = typename Policy::Operator>
struct MmaTensorOp;

// mma.sync: the warp reads its operands into registers with ldmatrix.
template <class WarpShape, class Policy, class Element>
struct MmaTensorOp<WarpShape, Policy, arch::MmaSync<Element>> {
  using Map = FragmentMap<WarpShape, Policy>;
  using Accumulators = typename Map::Accumulators;
  static constexpr int kDepth = Policy::MmaShape::kK;
  // One ldmatrix reads 16 columns of B, which is two instructions' worth.
  static constexpr int kColumnPairs = WarpShape::kN / 16;

  using FragmentA = Array<arch::Matrices<4>, Map::kStrips>;
  using FragmentB = Array<arch::Matrices<4>, kColumnPairs>;

  // The row that `lane` names to ldmatrix for the 16x16 block at (mn, k). The instruction wants A's
  // four matrices with M running fastest, and B's with K.
  template <class Tile, bool kIsA>
  static TORCHLASS_HOST_DEVICE constexpr int matrix_row_offset(int mn, int k, unsigned lane) {
    const int fast = lane / 8 % 2 * 8, slow = lane / 16 * 8;
    const Coord matrix = Tile::stored_at(mn + (kIsA ? fast : slow), k + (kIsA ? slow : fast));
    return Tile::offset(matrix + Coord{static_cast<int>(lane % 8), 0});
  }

  // The same for the block that lies (mn, k) further on than the warp's first, whose row is at
  // `first`. The swizzle is an XOR within a box's row, and all else adds a constant.
  template <class Tile>
  static TORCHLASS_HOST_DEVICE constexpr int further_row_offset(int first, int mn, int k) {
    const int distance = Tile::offset(Tile::stored_at(mn, k));
    const int in_row = distance % Tile::Swizzle::kBytes;
    return (first ^ in_row) + (distance - in_row);
  }

  // `k` counts from the warp's first block. Along a tile's rows its extent must be a power of two.
  template <class Tile>
  static TORCHLASS_DEVICE void load_a(FragmentA& a, const char* tile, int first, int k) {
    TORCHLASS_UNROLL
    for (int i = 0; i < Map::kStrips; ++i) {
      a[i] = arch::ldmatrix<4, Tile::kTransposed>(
          tile + further_row_offset<Tile>(first, i * Map::kStripDelta, k));
    }
  }

  template <class Tile>
  static TORCHLASS_DEVICE void load_b(FragmentB& b, const char* tile, int first, int k) {
    TORCHLASS_UNROLL
    for (int j = 0; j < kColumnPairs; ++j)
      b[j] =
          arch::ldmatrix<4, Tile::kTransposed>(tile + further_row_offset<Tile>(first, j * 16, k));
  }

  static TORCHLASS_DEVICE void multiply(float* d, const FragmentA& a, const FragmentB& b) {
    TORCHLASS_UNROLL
    for (int i = 0; i < Map::kStrips; ++i) {
      TORCHLASS_UNROLL
      for (int j = 0; j < 2 * kColumnPairs; ++j) {
        Policy::Operator::mma(d + i * Map::kStripRegisters + 4 * j, &a[i][0], &b[j / 2][j % 2 * 2]);
      }
    }
  }
};

// wgmma: four warps issue together, and the tensor cores read shared memory themselves.
template <class WarpShape, class Policy, class Element, int kN>
struct MmaTensorOp<WarpShape, Policy, arch::Wgmma<Element, kN>> {
  using Map = FragmentMap<WarpShape, Policy>;
  using Accumulators = typename Map::Accumulators;
  static_assert(WarpShape::kN == kN && Policy::OpDelta::kM % arch::kWarpgroupWarps == 0);

  // Issues one stage's instructions as a group, and returns while they run. `a` and `b` are the
  // shared addresses of the warpgroup's first rows.
  template <class TileA, class TileB>
  static TORCHLASS_DEVICE void multiply_async(Accumulators& d, uint32_t a, uint32_t b,
                                              bool accumulate) {
    const Descriptor<TileA> first_a(a);
    const Descriptor<TileB> first_b(b);
    arch::wgmma_fence();
    TORCHLASS_UNROLL
    for (int k = 0; k < WarpShape::kK; k += Policy::MmaShape::kK) {
      TORCHLASS_UNROLL
      for (int i = 0; i < Map::kStrips; ++i) {
        Policy::Operator::template mma<TileA, TileB>(&d[i * Map::kStripRegisters],
                                                     first_a.at(i * Map::kStripDelta, k),
                                                     first_b.at(0, k), accumulate || k > 0);
      }
    }
    arch::wgmma_commit();
  }
};

}  // namespace torchlass::warp
