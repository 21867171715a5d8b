// Cross-entropy on stored logits: one read for the loss, and one read and write for its gradient.
// A block has one token's row.
#pragma once

#include <cfloat>

#include "torchlass/core/chunk.h"
#include "torchlass/epilogue/exponentials.h"
#include "torchlass/launch/launch.h"
#include "torchlass/launch/logits.h"

namespace torchlass::pass {

inline constexpr int kLogitThreads = 256;

using epilogue::exponential;

// The sum of some exponentials, as `sum` * exp(`largest`), and a plain sum beside it.
struct LogitSums {
  float largest = -INFINITY, sum = 0, weighted = 0;

  // Returns what to take from a logit before its exponential is added.
  TORCHLASS_HOST_DEVICE float make_room_for(float logit) {
    const float next = fmaxf(largest, logit), shift = next == -INFINITY ? 0 : next;
    sum *= exponential(largest - shift);
    largest = next;
    return shift;
  }

  TORCHLASS_HOST_DEVICE void add(const LogitSums& other) {
    const float shift = make_room_for(other.largest);
    sum = fmaf(other.sum, exponential(other.largest - shift), sum);
    weighted += other.weighted;
  }

  TORCHLASS_HOST_DEVICE void store(float* statistics, int64_t row) const {
    statistics[3 * row] = largest, statistics[3 * row + 1] = sum,
                   statistics[3 * row + 2] = weighted;
  }
};

// One thread's share of a row.
template <class Element>
class LogitRow {
  static constexpr int kWidth = Chunk::kElements, kStep = kLogitThreads * kWidth, kInFlight = 2;
  using Pack = Array<epilogue::Logit, kWidth>;

 public:
  TORCHLASS_HOST_DEVICE LogitRow(const Logits& logits, int row, int thread)
      : logits_(logits),
        data_(logits.stored.ref.as<const Element>().pointer(0, {row, 0})),
        row_(row),
        cols_(logits.stored.extent.col),
        target_(logits.targets[row]),
        first_(thread * kWidth) {}

  // The exponentials leave the target out, for the reason in epilogue/exponentials.h. The
  // weighted sum is of the logits less the target's, so that what they share cannot swamp it.
  TORCHLASS_HOST_DEVICE LogitSums sums() const {
    LogitSums sums;
    const float centre = logits_.class_weights
                             ? fmaxf(as_logits({{{to_float(data_[target_])}}})[0].value, -FLT_MAX)
                             : 0;
    for_each_pack([&](int col, Pack pack) {
      if (logits_.class_weights) {
        for_each_inside(col, [&](int i) {
          sums.weighted =
              fmaf(logits_.class_weights[col + i], pack[i].value - centre, sums.weighted);
        });
      }
      if (has_target(col) || col + kWidth > cols_) {
        TORCHLASS_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          if (col + i == target_ || col + i >= cols_) pack[i].value = -INFINITY;
        }
      }
      float largest = pack[0].value;
      TORCHLASS_UNROLL
      for (int i = 1; i < kWidth; ++i) largest = fmaxf(largest, pack[i].value);
      const float shift = sums.make_room_for(largest);
      TORCHLASS_UNROLL
      for (int i = 0; i < kWidth; ++i) sums.sum += exponential(pack[i].value - shift);
    });
    return sums;
  }

  TORCHLASS_HOST_DEVICE void write(const LogitGradient& gradient) const {
    struct alignas(16) Rounded : Array<typename Numeric<Element>::Pair, kWidth / 2> {};
    const TokenGradient token = gradient.tokens[row_];
    Element* const result = gradient.result.as<Element>().pointer(0, {row_, 0});
    for_each_pack([&](int col, const Pack& pack) {
      Array<float, kWidth> values;
      TORCHLASS_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        const float other = token.spread * exponential(pack[i].value - token.shift);
        values[i] = target_ - col == i ? token.at_target : other;
      }
      if (logits_.class_weights) {
        for_each_inside(
            col, [&](int i) { values[i] -= token.smoothing * logits_.class_weights[col + i]; });
      }
      Rounded rounded;
      TORCHLASS_UNROLL
      for (int i = 0; i < kWidth; i += 2) {
        rounded[i / 2] =
            Numeric<Element>::pack(values[i] * pack[i].slope, values[i + 1] * pack[i + 1].slope);
      }
      *reinterpret_cast<Rounded*>(result + col) = rounded;
    });
  }

 private:
  TORCHLASS_HOST_DEVICE bool has_target(int col) const { return unsigned(target_ - col) < kWidth; }

#pragma nv_exec_check_disable
  TORCHLASS_HOST_DEVICE void for_each_inside(int col, auto body) const {
    TORCHLASS_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      if (col + i < cols_) body(i);
    }
  }

  // Scales and caps the values. The products are rounded, and not fused with the later subtraction,
  // so that the largest logit less itself is zero however large it is.
  TORCHLASS_HOST_DEVICE Pack as_logits(Pack pack) const {
    TORCHLASS_UNROLL
    for (int i = 0; i < kWidth; ++i)
      pack[i] = {arch::rounded_product(pack[i].value, logits_.scale), 1};
    if (logits_.cap > 0) {
      const float inverse = 1 / logits_.cap;
      TORCHLASS_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        const float bent = tanhf(pack[i].value * inverse);
        pack[i] = {arch::rounded_product(logits_.cap, bent), fmaf(-bent, bent, 1)};
      }
    }
    return pack;
  }

  // Calls `body(col, pack)`. Aligned chunks are read and shifted, except at the row's ends, where a
  // whole one would reach outside it. In an aligned row no thread reads another's columns.
#pragma nv_exec_check_disable
  TORCHLASS_HOST_DEVICE void for_each_pack(auto body) const {
    const int skip = reinterpret_cast<uintptr_t>(data_) / sizeof(Element) % kWidth;
    TORCHLASS_NO_UNROLL
    for (int col = first_; col < cols_;) {
      Pack pack{};
      if constexpr (sizeof(Element) == 2) {
        if (col >= skip && cols_ - col >= (kInFlight - 1) * kStep + 2 * kWidth) {
          Chunk low[kInFlight], high[kInFlight]{};
          TORCHLASS_UNROLL
          for (int j = 0; j < kInFlight; ++j) {
            const Chunk* chunks = reinterpret_cast<const Chunk*>(data_ + col + j * kStep - skip);
            low[j] = chunks[0];
            if (skip > 0) high[j] = chunks[1];
          }
          TORCHLASS_UNROLL
          for (int j = 0; j < kInFlight; ++j, col += kStep) {
            const Chunk chunk = Chunk::straddling(low[j], high[j], skip);
            TORCHLASS_UNROLL
            for (int i = 0; i < kWidth; ++i)
              pack[i].value = Numeric<Element>::unpack(chunk.words[i / 2], i % 2);
            body(col, as_logits(pack));
          }
          continue;
        }
      }
      for_each_inside(col, [&](int i) { pack[i].value = to_float(data_[col + i]); });
      body(col, as_logits(pack));
      col += kStep;
    }
  }

  const Logits& logits_;
  const Element* data_;
  int row_, cols_, target_, first_;
};

template <class Result>
struct LogitParams {
  Logits logits;
  Result result;
};

template <class Element>
__global__ void __launch_bounds__(kLogitThreads)
    sum_logits(const __grid_constant__ LogitParams<float*> params) {
  constexpr int kWarps = kLogitThreads / kWarpSize;
  __shared__ float of_warps[kWarps][3];
  LogitSums sums = LogitRow<Element>(params.logits, blockIdx.x, threadIdx.x).sums();
  TORCHLASS_UNROLL
  for (int bit = 1; bit < kWarpSize; bit *= 2) {
    sums.add({__shfl_xor_sync(~0u, sums.largest, bit), __shfl_xor_sync(~0u, sums.sum, bit),
              __shfl_xor_sync(~0u, sums.weighted, bit)});
  }
  if (threadIdx.x % kWarpSize == 0) {
    float* const own = of_warps[threadIdx.x / kWarpSize];
    own[0] = sums.largest, own[1] = sums.sum, own[2] = sums.weighted;
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int i = 1; i < kWarps; ++i) sums.add({of_warps[i][0], of_warps[i][1], of_warps[i][2]});
  sums.store(params.result, blockIdx.x);
}

template <class Element>
__global__ void __launch_bounds__(kLogitThreads)
    write_logit_gradient(const __grid_constant__ LogitParams<LogitGradient> params) {
  LogitRow<Element>(params.logits, blockIdx.x, threadIdx.x).write(params.result);
}

}  // namespace torchlass::pass
