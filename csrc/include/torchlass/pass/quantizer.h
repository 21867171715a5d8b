// Computes matrices, rounds them to e4m3, and writes them and their transposes, all in one pass.
//
// A block works on a square of 128. Blocks that share an SM hide each other's waits, and take one
// square each. One that has an SM to itself takes many, and fetches the next while it writes one.
#pragma once

#include <span>

#include "torchlass/arch/thread.h"
#include "torchlass/core/divisor.h"
#include "torchlass/core/status.h"
#include "torchlass/pass/quantizer_sources.h"

namespace torchlass::pass {

// Numbers the squares of some matrices, row by row.
class Squares {
 public:
  explicit Squares(std::span<const Coord> extents) {
    int64_t total = 0;
    for (size_t i = 0; i < kMaxQuantized; ++i) {
      extents_[i] = i < extents.size() ? extents[i] : Coord{};
      const int across = ceil_div(extents_[i].col, kScaleBlock);
      starts_[i] = total, per_row_[i] = Divisor(larger(across, 1));
      total += int64_t{ceil_div(extents_[i].row, kScaleBlock)} * across;
      require(total < 1 << 30, "quantised matrices may have fewer than 2**30 blocks");
    }
    count_ = total;
  }

  TORCHLASS_HOST_DEVICE int count() const { return count_; }

  TORCHLASS_DEVICE PatchPlace locate(int index) const {
    int matrix = 0;
    TORCHLASS_UNROLL
    for (int i = 1; i < kMaxQuantized; ++i) matrix += index >= starts_[i];
    const auto [row, col] = per_row_[matrix].divide(index - starts_[matrix]);
    return {matrix, {row, col}, extents_[matrix]};
  }

 private:
  Array<Coord, kMaxQuantized> extents_;
  Array<Divisor, kMaxQuantized> per_row_;
  Array<int, kMaxQuantized> starts_;
  int count_;
};

// The largest magnitude in each row of a square of one copy, or in all of it. Floats that are not
// negative compare as their bits do, so an integer atomic finds it.
template <bool kTransposed>
class CopyMaxima {
 public:
  TORCHLASS_DEVICE void clear() {
    if (threadIdx.x < kScaleBlock) sizes_[threadIdx.x] = 0;
  }

  TORCHLASS_DEVICE void add(const Patch& patch, const Float8Copy& copy) {
    constexpr int kFirstBit = kTransposed ? 8 : 1, kEndBit = kTransposed ? 32 : 8;
    const int lane = threadIdx.x % kWarpSize;
    if (!copy.values) return;
    if (copy.scale_rows > 1) {
      const int of_warp = __reduce_max_sync(~0u, bit_cast<int>(patch.largest()));
      if (lane == 0) atomicMax(sizes_, of_warp);
      return;
    }
    float largest[kPatchSide];
    TORCHLASS_UNROLL
    for (int row = 0; row < kPatchSide; ++row) largest[row] = patch.largest_in<kTransposed>(row);
    // At each step a lane keeps half of its rows, and hands the others to its partner.
    int first = own_row();
    TORCHLASS_UNROLL
    for (int step = 0; kFirstBit << step < kEndBit; ++step) {
      const int half = kPatchSide / 2 >> step;
      const bool is_upper = lane & kFirstBit << step;
      TORCHLASS_UNROLL
      for (int i = 0; i < half; ++i) {
        const float low = largest[i], high = largest[half + i];
        largest[i] = fmaxf(is_upper ? high : low,
                           __shfl_xor_sync(~0u, is_upper ? low : high, kFirstBit << step));
      }
      first += is_upper * half;
    }
    TORCHLASS_UNROLL
    for (int i = 0; i < kPatchSide * kFirstBit / kEndBit; ++i)
      atomicMax(&sizes_[first + i], bit_cast<int>(largest[i]));
  }

  // Once every thread has added its patch.
  TORCHLASS_DEVICE void write(const Patch& patch, const Float8Copy& copy, PatchPlace place) const {
    if (!copy.values) return;
    const Coord square = place.square.transposed_if(kTransposed);
    const auto [row, col] = place.first().transposed_if(kTransposed);
    const int count = copy.scale_rows > 1 ? 1 : kScaleBlock;
    if (threadIdx.x < count)
      copy.scales[square.col * copy.scale_stride + square.row * count + threadIdx.x] =
          scale(threadIdx.x).value;
    patch.write<kTransposed>(copy.values + row * copy.stride + col, copy.stride, copy.rows - row,
                             [&](int i) { return scale(count > 1 ? own_row() + i : 0); });
  }

 private:
  static TORCHLASS_DEVICE int own_row() {
    return PatchPlace::in_square().transposed_if(kTransposed).row;
  }

  TORCHLASS_DEVICE BlockScale scale(int row) const {
    return BlockScale(bit_cast<float>(sizes_[row]));
  }

  alignas(16) int sizes_[kScaleBlock];
};

TORCHLASS_DEVICE void write_sums(const Patch& patch, const Rounded& to, Coord first) {
  float* const sums = to.sums + first.row / kSummedRows * to.sums_stride + first.col;
  TORCHLASS_UNROLL
  for (int col = 0; col < kPatchSide; ++col) {
    float sum = 0;
    TORCHLASS_UNROLL
    for (int row = 0; row < kPatchSide; ++row) sum += patch.values[row][col];
    sum += __shfl_xor_sync(~0u, sum, 8);
    sum += __shfl_xor_sync(~0u, sum, 16);
    if (first.row % kSummedRows == 0) sums[col] = sum;
  }
}

template <class Source>
struct QuantizerParams {
  static constexpr bool kIsPersistent = Source::kBlocksPerSm == 1;
  typename Source::Work work;
  Squares squares;
};

template <class Source>
struct QuantizerShared {
  // With three sets, one barrier for each square is enough: while one set is filled, slower warps
  // may still read the last, and the next is cleared.
  static constexpr int kSets = 3;
  struct Maxima {
    CopyMaxima<false> plain;
    CopyMaxima<true> transposed;
  };

  typename Source::Stage stage;
  Maxima maxima[kSets][Source::kResults];
};

// There may be no more blocks than squares.
template <class Source>
__global__ void __launch_bounds__(kPatches, Source::kBlocksPerSm)
    quantize(const __grid_constant__ QuantizerParams<Source> params) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ Chunk quantizer_memory[];
  auto& shared = *reinterpret_cast<QuantizerShared<Source>*>(quantizer_memory);
  const auto& work = params.work;
  const auto fetch = [&](int index) {
    Source::fetch(work, params.squares.locate(index), shared.stage);
    arch::cp_async_commit();
  };
  const auto clear = [&](int set) {
    TORCHLASS_UNROLL
    for (auto& maxima : shared.maxima[set]) maxima.plain.clear(), maxima.transposed.clear();
  };
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();
  fetch(blockIdx.x);
  clear(0);
  __syncthreads();

  TORCHLASS_NO_UNROLL
  for (int index = blockIdx.x, set = 0;; index += gridDim.x) {
    const PatchPlace place = params.squares.locate(index);
    const bool has_next = params.kIsPersistent && index + gridDim.x < params.squares.count();
    Patch results[Source::kResults];
    arch::cp_async_wait<0>();
    Source::compute(work, place, shared.stage, results, [&] {
      if (has_next) fetch(index + gridDim.x);
    });

    auto& maxima = shared.maxima[set];
    TORCHLASS_UNROLL
    for (int i = 0; i < Source::kResults; ++i) {
      const Rounded to = Source::destination(work, place, i);
      if (to.sums) write_sums(results[i], to, place.first());
      maxima[i].plain.add(results[i], to.plain);
      maxima[i].transposed.add(results[i], to.transposed);
    }
    if (has_next) clear(set = (set + 1) % shared.kSets);
    __syncthreads();
    TORCHLASS_UNROLL
    for (int i = 0; i < Source::kResults; ++i) {
      const Rounded to = Source::destination(work, place, i);
      maxima[i].plain.write(results[i], to.plain, place);
      maxima[i].transposed.write(results[i], to.transposed, place);
    }
    if (!has_next) return;
  }
#else
  __trap();
#endif
}

}  // namespace torchlass::pass
