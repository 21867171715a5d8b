// Reads float32 operands from a shared tile into the registers that tensor cores take.
#pragma once

#include "torchlass/arch/memory.h"
#include "torchlass/core/pieces.h"
#include "torchlass/core/shape.h"

namespace torchlass::warp {

// The 16x8 block at (mn, k), as a TF32 instruction takes it: lane `l` holds rows `l / 4` and 8
// below, at column `l % 4` and then 4 to the right.
template <class Tile>
TORCHLASS_DEVICE arch::Matrices<4> read_floats(const char* tile, int mn, int k, unsigned lane) {
  if constexpr (!Tile::kTransposed) {
    const Coord row{mn + int(lane % 16), k + int(lane / 16) * 4};
    return arch::ldmatrix<4, false>(tile + Tile::offset(row));
  } else {
    // Odd lanes read their two columns in the other order, which avoids bank conflicts.
    const bool odd = lane % 2;
    arch::Matrices<4> block;
    TORCHLASS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto read = [&](bool right) {
        const Coord at{int(lane % 4) + 4 * right, mn + 8 * half + int(lane / 4)};
        return *reinterpret_cast<const uint32_t*>(tile + Tile::offset({k, 0}) + Tile::offset(at));
      };
      const uint32_t first = read(odd), second = read(!odd);
      block[half] = odd ? second : first;
      block[half + 2] = odd ? first : second;
    }
    return block;
  }
}

// A 16x16 block as two of those, scaled for splitting.
using ScaledBlock = Array<arch::Matrices<4>, 2>;

template <class Tile>
TORCHLASS_DEVICE ScaledBlock read_scaled(const char* tile, int mn, int k, unsigned lane) {
  ScaledBlock halves{read_floats<Tile>(tile, mn, k, lane),
                     read_floats<Tile>(tile, mn, k + 8, lane)};
  TORCHLASS_UNROLL
  for (int i = 0; i < 8; ++i) {
    uint32_t& bits = halves[i / 4][i % 4];
    bits = bit_cast<uint32_t>(bit_cast<float>(bits) * kPieceScale);
  }
  return halves;
}

// Columns `i` and `i + 4` become neighbours, which is harmless if the other operand has the same
// order.
TORCHLASS_DEVICE Array<arch::Matrices<4>, kPieces> split_block(const ScaledBlock& blocks) {
  Array<arch::Matrices<4>, kPieces> pieces;
  TORCHLASS_UNROLL
  for (int i = 0; i < 4; ++i) {
    const auto& block = blocks[i / 2];
    const auto pairs = split_pair(bit_cast<float>(block[i % 2]), bit_cast<float>(block[i % 2 + 2]));
    TORCHLASS_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) pieces[piece][i] = pairs[piece];
  }
  return pieces;
}

}  // namespace torchlass::warp
