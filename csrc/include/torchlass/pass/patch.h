// A thread's 8x8 part of a square of 128, on its way from memory to e4m3.
//
// A thread holds whole rows and whole columns of bytes, so the transpose needs no exchange. A warp
// is 4 threads high and 8 wide, which fills whole sectors in both copies.
#pragma once

#include "torchlass/arch/memory.h"
#include "torchlass/arch/pairs.h"
#include "torchlass/launch/quantization.h"
#include "torchlass/pass/pack.h"

namespace torchlass::pass {

inline constexpr int kPatchSide = kPackWidth;
inline constexpr int kPatches = kScaleBlock * kScaleBlock / (kPatchSide * kPatchSide);
static_assert(kPatchSide == kKeptBlock);

// Where this thread's patch lies, in one of a launch's matrices.
struct PatchPlace {
  int matrix;
  Coord square, extent;

  static TORCHLASS_DEVICE Coord in_square() {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    return {(warp / 2 * 4 + lane / 8) * kPatchSide, (warp % 2 * 8 + lane % 8) * kPatchSide};
  }

  TORCHLASS_DEVICE Coord first() const {
    return in_square() + Coord{square.row * kScaleBlock, square.col * kScaleBlock};
  }

  // A width is a multiple of the patch's.
  TORCHLASS_DEVICE int rows_inside() const {
    return first().col < extent.col ? extent.row - first().row : 0;
  }
};

struct Patch {
  float values[kPatchSide][kPatchSide];

  // `body` gets each value, its row and its column.
  TORCHLASS_DEVICE void for_each(auto body) {
    TORCHLASS_UNROLL
    for (int i = 0; i < kPatchSide * kPatchSide; ++i)
      body(values[i / kPatchSide][i % kPatchSide], i / kPatchSide, i % kPatchSide);
  }

  template <bool kTransposed>
  TORCHLASS_DEVICE float at(int row, int col) const {
    return kTransposed ? values[col][row] : values[row][col];
  }

  // A NaN is passed over, and stays one when it is rounded.
  template <bool kTransposed>
  TORCHLASS_DEVICE float largest_in(int row) const {
    float largest = 0;
    TORCHLASS_UNROLL
    for (int col = 0; col < kPatchSide; ++col)
      largest = fmaxf(largest, fabsf(at<kTransposed>(row, col)));
    return largest;
  }

  TORCHLASS_DEVICE float largest() const {
    float largest = largest_in<false>(0);
    TORCHLASS_UNROLL
    for (int row = 1; row < kPatchSide; ++row) largest = fmaxf(largest, largest_in<false>(row));
    return largest;
  }

  // Writes the first `rows` rows, each with the scale that `scale_of` gives for it.
  template <bool kTransposed>
  TORCHLASS_DEVICE void write(e4m3* to, int64_t stride, int rows, auto scale_of) const {
    TORCHLASS_UNROLL
    for (int row = 0; row < kPatchSide; ++row, to += stride) {
      const float inverse = scale_of(row).inverse;
      const auto four = [&](int col) {
        const auto scaled = [&](int i) { return at<kTransposed>(row, col + i) * inverse; };
        return arch::round_to_e4m3(scaled(0), scaled(1), scaled(2), scaled(3));
      };
      const uint2 bytes{four(0), four(4)};
      if (row < rows) *reinterpret_cast<uint2*>(to) = bytes;
    }
  }

  TORCHLASS_DEVICE void keep(const KeptMatrix& to, const PatchPlace& place) const {
    const auto [row, col] = place.first();
    const BlockScale scale(largest());
    to.scale_at(row, col) = scale.value;
    write<false>(to.at(row, col), to.stride, place.extent.row - row, [&](int) { return scale; });
  }
};

// The two kinds of input. A thread fetches its next patch into its own part of `Stage`, in shared
// memory, so no barrier is needed. What is missing or lies past an edge becomes zeros.

template <class Element>
class DensePatch {
  static constexpr int kChunks = sizeof(Pack<Element>) / sizeof(Chunk);

 public:
  struct Stage {
    Chunk chunks[kPatchSide][kChunks][kPatches];
  };

  static TORCHLASS_DEVICE void fetch(const Rows& from, const PatchPlace& place, Stage& to) {
    const int rows = from ? place.rows_inside() : 0;
    int64_t offset = from.offset(place.first().row) + place.first().col;
    TORCHLASS_UNROLL
    for (int row = 0; row < kPatchSide; ++row, offset += from.strides[0]) {
      TORCHLASS_UNROLL
      for (int i = 0; i < kChunks; ++i)
        arch::cp_async<16>(&to.chunks[row][i][threadIdx.x],
                           Pack<Element>::address(from, offset) + i,
                           row < rows && (i == 0 || from.is_wide()) ? 16 : 0);
    }
  }

  TORCHLASS_DEVICE explicit DensePatch(const Stage& stage) {
    TORCHLASS_UNROLL
    for (int i = 0; i < kPatchSide * kChunks; ++i)
      rows_[i / kChunks][i % kChunks] = stage.chunks[i / kChunks][i % kChunks][threadIdx.x];
  }

  TORCHLASS_DEVICE Patch widen(const Rows& from) const {
    Array<Floats, kPatchSide> rows;
    TORCHLASS_UNROLL
    for (int row = 0; row < kPatchSide; ++row)
      rows[row] = bit_cast<Pack<Element>>(rows_[row]).widen(from);
    Patch patch;
    patch.for_each([&](float& x, int row, int col) { x = rows[row][col]; });
    return patch;
  }

 private:
  Array<Chunk, kChunks> rows_[kPatchSide];
};

class KeptPatch {
 public:
  struct Stage {
    uint2 rows[kPatchSide][kPatches];
    float scales[kPatches];
  };

  static TORCHLASS_DEVICE void fetch(const KeptMatrix& from, const PatchPlace& place, Stage& to) {
    const auto [first, col] = place.first();
    arch::cp_async<4>(&to.scales[threadIdx.x], &from.scale_at(first, col), 4);
    const e4m3* bytes = from.at(first, col);
    TORCHLASS_UNROLL
    for (int row = 0; row < kPatchSide; ++row, bytes += from.stride)
      arch::cp_async<8>(&to.rows[row][threadIdx.x], bytes, row < place.rows_inside() ? 8 : 0);
  }

  TORCHLASS_DEVICE explicit KeptPatch(const Stage& stage) : scale_(stage.scales[threadIdx.x]) {
    TORCHLASS_UNROLL
    for (int row = 0; row < kPatchSide; ++row) rows_[row] = stage.rows[row][threadIdx.x];
  }

  // Makes a stage that is never fetched into hold ones.
  static TORCHLASS_DEVICE void fill_with_ones(Stage& stage) {
    constexpr uint32_t kOnes = 0x38383838;
    stage.scales[threadIdx.x] = 1;
    TORCHLASS_UNROLL
    for (int row = 0; row < kPatchSide; ++row) stage.rows[row][threadIdx.x] = {kOnes, kOnes};
  }

  TORCHLASS_DEVICE float at(int row, int col) const {
    const uint32_t pair =
        arch::widen_e4m3((col < 4 ? rows_[row].x : rows_[row].y) >> 8 * (col & 2));
    return Numeric<float16>::unpack(pair, col % 2) * scale_;
  }

 private:
  uint2 rows_[kPatchSide];
  float scale_;
};

}  // namespace torchlass::pass
