// Computes a matrix, rounds it to e4m3, and writes it and its transpose, all in one pass.
//
// A block has one square of 128 and a thread one of 8, so the transpose needs no exchange. A warp
// is 4 threads high and 8 wide, which fills whole sectors in both copies.
#pragma once

#include "torchlass/arch/memory.h"
#include "torchlass/arch/pairs.h"
#include "torchlass/arch/thread.h"
#include "torchlass/core/divisor.h"
#include "torchlass/launch/quantization.h"
#include "torchlass/pass/pack.h"

namespace torchlass::pass {

// Neighbouring blocks take the same square of each matrix, since those may share their inputs.
struct QuantizerParams {
  static constexpr int kThreads = 256;
  Quantization work;
  Divisor matrices, squares_across;
};

template <class Element>
class QuantizerThread {
  static constexpr int kSide = kPackWidth;
  static_assert(kSide == kKeptBlock);
  using Loaded = Pack<Element>;

 public:
  // The largest size in each row and each column of the square, and then in all of it.
  using Maxima = Array<Array<int, kScaleBlock + 1>, 2>;

  TORCHLASS_DEVICE QuantizerThread(const QuantizedMatrix& matrix, Coord square)
      : matrix_(matrix), square_(square) {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    own_ = {(warp / 2 * 4 + lane / 8) * kSide, (warp % 2 * 8 + lane % 8) * kSide};
    rows_inside_ = first().col < matrix.cols ? matrix.rows - first().row : 0;
  }

  TORCHLASS_DEVICE void compute(epilogue::Activation activation) {
    const auto assign = [](float& x, float value) { x = value; };
    const auto multiply = [](float& x, float value) { x *= value; };
    if (matrix_.kept_pre) {
      read(matrix_.kept_pre, assign);
    } else {
      // A factor that is kept is read twice, since the registers cannot hold both.
      TORCHLASS_NO_UNROLL
      for (int i = !matrix_.pre || matrix_.keeps[1]; i >= 0; --i) {
        read(i ? matrix_.factor : matrix_.pre, assign);
        if (!matrix_.pre) return;
        if (matrix_.keeps[i]) keep(matrix_.keeps[i]);
      }
    }
    epilogue::with_activation(activation, [&](auto function) {
      TORCHLASS_UNROLL
      for (int i = 0; i < kSide * kSide; ++i) {
        float& x = values_[i / kSide][i % kSide];
        const epilogue::Activated result = function(x, 1);
        x = matrix_.takes_slope ? result.gradient : result.value;
      }
    });
    // Past an edge an activation is zero, and a slope meets a factor of zero.
    if (matrix_.factor) read(matrix_.factor, multiply);
    if (matrix_.kept_factor) read(matrix_.kept_factor, multiply);
  }

  TORCHLASS_DEVICE void normalize(const KnownNorm& norm) {
    const Coord start = first();
    if (start.col >= matrix_.cols) return;
    const Floats factors =
        factors_of(Loaded::read(norm.weight, start.col), norm.weight, norm.weight_offset);
    const Floats bias = Loaded::read(norm.bias, start.col);
    TORCHLASS_UNROLL
    for (int row = 0; row < kSide; ++row) {
      if (!is_inside(row)) continue;
      const auto [mean, scale] = norm.statistics[start.row + row];
      TORCHLASS_UNROLL
      for (int col = 0; col < kSide; ++col)
        values_[row][col] = fmaf((values_[row][col] - mean) * scale, factors[col], bias[col]);
    }
    if constexpr (std::is_same_v<Element, AnyType>) {
      if (norm.type == Type::kBFloat16) round_to<bfloat16>();
      if (norm.type == Type::kFloat16) round_to<float16>();
    } else {
      round_to<Element>();
    }
  }

  TORCHLASS_DEVICE void write_sums() const {
    float* const sums = matrix_.sums + first().row / kSummedRows * matrix_.sums_stride;
    TORCHLASS_UNROLL
    for (int col = 0; col < kSide; ++col) {
      float sum = 0;
      TORCHLASS_UNROLL
      for (int row = 0; row < kSide; ++row) sum += values_[row][col];
      sum += __shfl_xor_sync(~0u, sum, 8);
      sum += __shfl_xor_sync(~0u, sum, 16);
      if (own_.row % kSummedRows == 0) sums[first().col + col] = sum;
    }
  }

  // Sizes compare as their bits do. A NaN is passed over, and stays one when it is rounded.
  template <bool kTransposed>
  TORCHLASS_DEVICE void find_maxima(const Float8Copy& copy, Maxima& maxima) const {
    constexpr int kFirstBit = kTransposed ? 8 : 1, kEndBit = kTransposed ? 32 : 8;
    const int lane = threadIdx.x % kWarpSize;
    float of_all = 0;
    TORCHLASS_UNROLL
    for (int row = 0; row < kSide; ++row) {
      float largest = 0;
      TORCHLASS_UNROLL
      for (int col = 0; col < kSide; ++col)
        largest = fmaxf(largest, fabsf(at<kTransposed>(row, col)));
      of_all = fmaxf(of_all, largest);
      if (copy.scale_rows > 1) continue;
      TORCHLASS_UNROLL
      for (int bit = kFirstBit; bit < kEndBit; bit *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, bit));
      if ((lane & (kEndBit - kFirstBit)) == 0)
        atomicMax(&maxima[kTransposed][own_.transposed_if(kTransposed).row + row],
                  bit_cast<int>(largest));
    }
    if (copy.scale_rows == 1) return;
    const int of_warp = __reduce_max_sync(~0u, bit_cast<int>(of_all));
    if (lane == 0) atomicMax(&maxima[kTransposed][kScaleBlock], of_warp);
  }

  template <bool kTransposed>
  TORCHLASS_DEVICE void write(const Float8Copy& copy, const Maxima& maxima) const {
    const Coord own = own_.transposed_if(kTransposed), square = square_.transposed_if(kTransposed);
    const Coord start = first().transposed_if(kTransposed);
    const auto scale_of = [&](int row) {
      return BlockScale(
          bit_cast<float>(maxima[kTransposed][copy.scale_rows > 1 ? kScaleBlock : row]));
    };
    const int count = copy.scale_rows > 1 ? 1 : kScaleBlock;
    if (threadIdx.x < count)
      copy.scales[square.col * copy.scale_stride + square.row * count + threadIdx.x] =
          scale_of(threadIdx.x).value;
    TORCHLASS_UNROLL
    for (int row = 0; row < kSide; ++row) {
      const uint2 bytes = in_e4m3<kTransposed>(row, scale_of(own.row + row));
      if (start.row + row < copy.rows)
        *reinterpret_cast<uint2*>(copy.values + (start.row + row) * copy.stride + start.col) =
            bytes;
    }
  }

 private:
  TORCHLASS_DEVICE Coord first() const {
    return own_ + Coord{square_.row * kScaleBlock, square_.col * kScaleBlock};
  }

  template <bool kTransposed>
  TORCHLASS_DEVICE float at(int row, int col) const {
    return kTransposed ? values_[col][row] : values_[row][col];
  }

  TORCHLASS_DEVICE bool is_inside(int row) const { return row < rows_inside_; }

  template <bool kTransposed>
  TORCHLASS_DEVICE uint2 in_e4m3(int row, BlockScale scale) const {
    const auto four = [&](int col) {
      const auto scaled = [&](int i) { return at<kTransposed>(row, col + i) * scale.inverse; };
      return arch::round_to_e4m3(scaled(0), scaled(1), scaled(2), scaled(3));
    };
    return {four(0), four(4)};
  }

  template <class Half>
  TORCHLASS_DEVICE void round_to() {
    TORCHLASS_UNROLL
    for (int i = 0; i < kSide * kSide; ++i) {
      float& x = values_[i / kSide][i % kSide];
      x = to_float(Numeric<Half>::round(x));
    }
  }

  TORCHLASS_DEVICE void keep(const KeptMatrix& to) const {
    const Coord start = first();
    float largest = 0;
    TORCHLASS_UNROLL
    for (int i = 0; i < kSide * kSide; ++i)
      largest = fmaxf(largest, fabsf(values_[i / kSide][i % kSide]));
    const BlockScale scale(largest);
    to.scale_at(start.row, start.col) = scale.value;
    e4m3* bytes = to.at(start.row, start.col);
    TORCHLASS_UNROLL
    for (int row = 0; row < kSide; ++row, bytes += to.stride) {
      if (start.row + row < matrix_.rows)
        *reinterpret_cast<uint2*>(bytes) = in_e4m3<false>(row, scale);
    }
  }

  TORCHLASS_DEVICE void read(const KeptMatrix& from, auto combine) {
    const Coord start = first();
    const float scale = from.scale_at(start.row, start.col);
    const e4m3* next = from.at(start.row, start.col);
    uint2 bytes[kSide] = {};
    TORCHLASS_UNROLL
    for (int row = 0; row < kSide; ++row, next += from.stride) {
      if (is_inside(row)) bytes[row] = *reinterpret_cast<const uint2*>(next);
    }
    TORCHLASS_UNROLL
    for (int row = 0; row < kSide; ++row) {
      TORCHLASS_UNROLL
      for (int col = 0; col < kSide; ++col) {
        const uint32_t pair =
            arch::widen_e4m3((col < 4 ? bytes[row].x : bytes[row].y) >> 8 * (col & 2));
        combine(values_[row][col], Numeric<float16>::unpack(pair, col % 2) * scale);
      }
    }
  }

  TORCHLASS_DEVICE void read(const Rows& rows, auto combine) {
    constexpr int kAtOnce = 128 / sizeof(Loaded);
    int64_t offset = rows.offset(first().row) + first().col;
    TORCHLASS_UNROLL
    for (int row = 0; row < kSide; row += kAtOnce) {
      Loaded packs[kAtOnce];
      TORCHLASS_UNROLL
      for (int i = 0; i < kAtOnce; ++i, offset += rows.strides[0])
        packs[i].load(rows, offset, is_inside(row + i));
      TORCHLASS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const Floats loaded = packs[i].widen(rows);
        TORCHLASS_UNROLL
        for (int col = 0; col < kSide; ++col) combine(values_[row + i][col], loaded[col]);
      }
    }
  }

  const QuantizedMatrix& matrix_;
  Coord square_, own_;
  int rows_inside_;
  float values_[kSide][kSide];
};

// A block reads its inputs one after another, and an SM has too few blocks to hide those waits.
TORCHLASS_DEVICE void prefetch_square(const QuantizedMatrix& matrix, Coord square) {
  const int row = square.row * kScaleBlock + threadIdx.x / 2;
  const int col = square.col * kScaleBlock + threadIdx.x % 2 * (kScaleBlock / 2);
  if (row >= matrix.rows || col >= matrix.cols) return;
  if (matrix.pre) arch::prefetch_l2(matrix.pre.at(matrix.pre.offset(row) + col));
  if (matrix.factor) arch::prefetch_l2(matrix.factor.at(matrix.factor.offset(row) + col));
  if (matrix.kept_pre) arch::prefetch_l2(matrix.kept_pre.at(row, col));
  if (matrix.kept_factor) arch::prefetch_l2(matrix.kept_factor.at(row, col));
}

// All inputs that are not in FP8 have this type, as does a norm's result.
template <class Element>
__global__ void __launch_bounds__(QuantizerParams::kThreads, 2)
    quantize(const __grid_constant__ QuantizerParams params) {
#if __CUDA_ARCH__ >= 900
  using Thread = QuantizerThread<Element>;
  __shared__ typename Thread::Maxima maxima;
  const auto [square, index] = params.matrices.divide(blockIdx.x);
  const auto [row, col] = params.squares_across.divide(square);
  const QuantizedMatrix& matrix = params.work.matrices[index];
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();
  if (row * kScaleBlock >= matrix.rows || col * kScaleBlock >= matrix.cols) return;
  prefetch_square(matrix, {row, col});
  if (threadIdx.x <= kScaleBlock) maxima[0][threadIdx.x] = maxima[1][threadIdx.x] = 0;
  __syncthreads();

  Thread thread(matrix, {row, col});
  thread.compute(params.work.activation);
  if (params.work.norm.statistics) thread.normalize(params.work.norm);
  if (matrix.sums) thread.write_sums();
  if (matrix.plain.values) thread.template find_maxima<false>(matrix.plain, maxima);
  if (matrix.transposed.values) thread.template find_maxima<true>(matrix.transposed, maxima);
  __syncthreads();
  if (matrix.plain.values) thread.template write<false>(matrix.plain, maxima);
  if (matrix.transposed.values) thread.template write<true>(matrix.transposed, maxima);
#else
  __trap();
#endif
}

}  // namespace torchlass::pass
