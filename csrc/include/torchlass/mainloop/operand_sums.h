// Sums an operand along K while its tiles pass through shared memory. In a weight gradient that is
// the bias gradient, which no epilogue could produce, since the accumulators have lost it.
#pragma once

#include "torchlass/arch/memory.h"
#include "torchlass/core/divisor.h"
#include "torchlass/core/numeric.h"
#include "torchlass/core/status.h"
#include "torchlass/scheduler/dense.h"

namespace torchlass::mainloop {

// OperandSums in the kernel's orientation.
struct SumParams {
  void* destination;
  bool is_float, of_b;
  int extent, part_stride;
  // All tiles along the other side load the same operand, so the first few divide the work.
  int sharing_tiles;
  Divisor tile_across;

  SumParams() = default;
  SumParams(const gemm::Arguments& args, Coord tile, bool swap)
      : destination(args.sums.destination),
        is_float(args.sums.is_float),
        of_b(args.sums.of_b != swap),
        extent((args.sums.of_b ? args.b : args.a).view.extent.row),
        part_stride(round_up(extent, 4)),
        sharing_tiles(smaller(ceil_div((args.sums.of_b ? args.a : args.b).view.extent.row,
                                       of_b ? tile.row : tile.col),
                              16)),
        tile_across(of_b ? tile.row : tile.col) {
    require(!destination || (args.a.major == Major::kMN && args.b.major == Major::kMN &&
                             args.a.view.batches == 1),
            "operand sums need one pair of MN-major operands");
  }
};

// One warp's share of the sums, in blocks of 16 rows. `Tile` is the operand's MN-major tile.
template <class Element, class Tile, int kWarps>
class OperandSummer {
  static constexpr int kBlocks = Tile::kCols / 16;
  static constexpr int kMaxShare = ceil_div(kBlocks, kWarps);

 public:
  TORCHLASS_DEVICE OperandSummer(const SumParams& params, Coord tile_origin, int warp)
      : params_(params) {
    const Coord origin = tile_origin.transposed_if(params.of_b);
    const int across = params.tile_across.divide(origin.col).quotient;
    first_row_ = origin.row;
    first_block_ = across < params.sharing_tiles ? across + warp * params.sharing_tiles : kBlocks;
  }

  TORCHLASS_DEVICE void add(const char* tile, int lane) {
    for_each_block([&](int share, int block) {
      TORCHLASS_NO_UNROLL
      for (int k = 0; k < Tile::kRows; k += 16) {
        const Coord row{k + lane / 16 * 8 + lane % 8, block * 16 + lane / 8 % 2 * 8};
        const auto pairs = arch::ldmatrix<4, true>(tile + Tile::offset(row));
        TORCHLASS_UNROLL
        for (int half = 0; half < 2; ++half)
          sums_[share][half] += total(pairs[half]) + total(pairs[half + 2]);
      }
    });
  }

  // Each part of a split K has its own row of the destination. The first also clears those up to
  // `rows` that its tile has no part for.
  TORCHLASS_DEVICE void store(scheduler::Share own, int lane, int rows = 1) {
    for_each_block([&](int share, int block) {
      TORCHLASS_UNROLL
      for (int half = 0; half < 2; ++half) {
        float sum = sums_[share][half];
        sum += __shfl_xor_sync(~0u, sum, 1);
        sum += __shfl_xor_sync(~0u, sum, 2);
        const int row = first_row_ + block * 16 + half * 8 + lane / 4;
        if (lane % 4 > 0 || row >= params_.extent) continue;
        if (params_.is_float) {
          float* const column = static_cast<float*>(params_.destination) + row;
          column[int64_t{own.part} * params_.part_stride] = sum;
          TORCHLASS_NO_UNROLL
          for (int part = own.part == 0 ? own.parts : rows; part < rows; ++part)
            column[int64_t{part} * params_.part_stride] = 0;
        } else {
          static_cast<Element*>(params_.destination)[row] = Numeric<Element>::round(sum);
        }
      }
    });
  }

 private:
  static TORCHLASS_DEVICE float total(uint32_t pair) {
    return Numeric<Element>::unpack(pair, 0) + Numeric<Element>::unpack(pair, 1);
  }

  template <class Body>
  TORCHLASS_DEVICE void for_each_block(Body body) const {
    TORCHLASS_UNROLL
    for (int share = 0; share < kMaxShare; ++share) {
      const int block = first_block_ + share * kWarps * params_.sharing_tiles;
      if (block >= kBlocks) break;
      body(share, block);
    }
  }

  const SumParams& params_;
  int first_row_, first_block_;
  float sums_[kMaxShare][2] = {};
};

}  // namespace torchlass::mainloop
