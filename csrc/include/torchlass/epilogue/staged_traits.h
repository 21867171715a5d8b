#pragma once

#include "torchlass/epilogue/op.h"
#include "torchlass/epilogue/window.h"
#include "torchlass/tile/shared_tile.h"
#include "torchlass/tile/tile_iterator.h"

namespace torchlass::epilogue {

// How subtiles go between shared and global memory. With `kEither`, TMA moves those that it can.
enum class Transport { kIterators, kTma, kEither };

// What the staged driver derives from a warp's tile and its Op. It moves one subtile at a time:
// `kCols` columns of one 16-row strip of accumulators.
template <class Op_, class Map_, int kCols, bool kTransposed_, Transport kTransport,
          class Window_ = WholeOutput>
struct StagedEpilogueTraits {
  using Op = Op_;
  using Map = Map_;
  using Window = Window_;
  static constexpr bool kTransposed = kTransposed_;
  // Where there is TMA, there is stmatrix too.
  static constexpr bool kOnHopper = kTransport != Transport::kIterators;
  static constexpr bool kHasIterators = kTransport != Transport::kTma;
  static_assert(Map::kCols % kCols == 0 && 64 % kCols == 0 && (kOnHopper || !kTransposed));

  // Each of the functor's accumulators in turn, in the map's order.
  using Accumulators = Array<float, Op::kAccumulators * Map::Accumulators::kSize>;
  static constexpr int kRegisters = Map::kStripRows * kCols / kWarpSize;
  static constexpr int kSubtilesPerStrip = Map::kCols / kCols;
  static constexpr int kSubtiles = Map::kStrips * kSubtilesPerStrip;
  static constexpr int kSources = Op::count(Kind::kSource), kStores = Op::Stores::kSize;

  // Bit masks of the 32-bit tensors.
  static constexpr unsigned kWideSources = [] {
    unsigned mask = 0;
    Op::Loads::for_each([&]<class Load, int kIndex>() {
      if (Load::kKind == Kind::kSource && sizeof(typename Load::Element) != 2)
        mask |= 1 << Op::count(Kind::kSource, kIndex);
    });
    return mask;
  }();
  static constexpr unsigned kWideStores = [] {
    unsigned mask = 0;
    Op::Stores::for_each(
        [&]<class Element, int kIndex>() { mask |= (sizeof(Element) != 2) << kIndex; });
    return mask;
  }();
  static constexpr int kBufferBytes =
      Map::kStripRows * kCols * (kWideSources | kWideStores ? 4 : 2);

  // A buffer lies the way the output does.
  template <class Element>
  using Layout = tile::SharedTile<Element, kTransposed ? kCols : Map::kStripRows,
                                  kTransposed ? Map::kStripRows : kCols>;

  // Where a subtile starts in the output, given where the warp's accumulators start.
  static TORCHLASS_HOST_DEVICE constexpr Coord subtile_origin(Coord warp_origin, int subtile) {
    return (warp_origin + Map::coord(0, subtile * kRegisters)).transposed_if(kTransposed);
  }

  // `kCount` of a lane's values of one subtile of one tensor, and their way to and from a buffer.
  // `first` is the number of the first among the subtile's.
  template <class Element, int kCount = kRegisters>
  struct Packed {
    static constexpr bool kWide = sizeof(Element) == 4;
    static_assert(kWide || sizeof(Element) == 2);
    // One ldmatrix or stmatrix moves this many words, each a matrix of two registers.
    static constexpr int kMatrices = smaller(kCount / 2, 4);
    using Words = Array<uint32_t, kCount>;

    static TORCHLASS_HOST_DEVICE void put(Words& words, int reg, const Fragment<4>& values) {
      TORCHLASS_UNROLL
      for (int i = 0; i < 4; i += kWide ? 1 : 2) {
        if constexpr (kWide) {
          words[reg + i] = bit_cast<uint32_t>(values[i]);
        } else {
          words[(reg + i) / 2] = Numeric<Element>::pack(values[i], values[i + 1]);
        }
      }
    }

    static TORCHLASS_HOST_DEVICE float get(const Words& words, int reg) {
      if constexpr (kWide) {
        return bit_cast<float>(words[reg]);
      } else {
        return Numeric<Element>::unpack(words[reg / 2], reg % 2);
      }
    }

    // The swizzle is an XOR, so the lane's part of an offset and the register's combine by one.
    static TORCHLASS_HOST_DEVICE constexpr int offset(int lane, int reg) {
      return Layout<Element>::offset(Map::coord(lane, 0).transposed_if(kTransposed)) ^
             Layout<Element>::offset(Map::coord(0, reg).transposed_if(kTransposed));
    }

    // The buffer row that `lane` names to ldmatrix and stmatrix, for the values from `reg` on.
    static TORCHLASS_HOST_DEVICE constexpr int matrix_row(unsigned lane, int reg) {
      const Coord matrix = Map::coord(0, lane / 8 % kMatrices * 2).transposed_if(kTransposed);
      return Layout<Element>::offset(matrix + Coord{int(lane % 8), 0}) ^ offset(0, reg);
    }

    static TORCHLASS_DEVICE void read(Words& words, const char* buffer, int first, int lane) {
      TORCHLASS_UNROLL
      for (int reg = 0; reg < kCount; reg += kWide ? 1 : 2 * kMatrices) {
        if constexpr (kWide) {
          words[reg] =
              *reinterpret_cast<const uint32_t*>(buffer + (offset(lane, first) ^ offset(0, reg)));
        } else {
          const auto m =
              arch::ldmatrix<kMatrices, kTransposed>(buffer + matrix_row(lane, first + reg));
          TORCHLASS_UNROLL
          for (int j = 0; j < kMatrices; ++j) words[reg / 2 + j] = m[j];
        }
      }
    }

    static TORCHLASS_DEVICE void write_if(bool wanted, const Words& words, char* buffer, int first,
                                          int lane) {
      if constexpr (!kWide && kOnHopper) {
        TORCHLASS_UNROLL
        for (int reg = 0; reg < kCount; reg += 2 * kMatrices) {
          arch::stmatrix_if<kMatrices, kTransposed>(wanted, buffer + matrix_row(lane, first + reg),
                                                    &words[reg / 2]);
        }
      } else if (wanted) {
        TORCHLASS_UNROLL
        for (int reg = 0; reg < kCount; reg += kWide && kTransposed ? 1 : 2) {
          char* const place = buffer + (offset(lane, first) ^ offset(0, reg));
          if constexpr (kWide && !kTransposed) {
            *reinterpret_cast<uint2*>(place) = {words[reg], words[reg + 1]};
          } else {
            *reinterpret_cast<uint32_t*>(place) = words[kWide ? reg : reg / 2];
          }
        }
      }
    }
  };
};

}  // namespace torchlass::epilogue
