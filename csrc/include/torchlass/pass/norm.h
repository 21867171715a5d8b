// RMSNorm and LayerNorm, and their gradients. A block holds a row in registers, so each tensor
// moves once.
#pragma once

#include "torchlass/arch/memory.h"
#include "torchlass/pass/block_sum.h"

namespace torchlass::pass {

inline constexpr int kNormPacks = kMaxRowWidth / (kMaxBlockThreads * kPackWidth);

inline int norm_threads(int width) {
  return round_up(ceil_div(width, kNormPacks * kPackWidth), kWarpSize);
}

// Calls `body(index, first column, whether that is inside the row)` for each of a thread's packs.
TORCHLASS_DEVICE void for_each_pack(int width, auto body) {
  TORCHLASS_UNROLL
  for (int pack = 0; pack < kNormPacks; ++pack) {
    const int col = (pack * blockDim.x + threadIdx.x) * kPackWidth;
    body(pack, col, col < width);
  }
}

// A block has one row. All tensors have this type.
template <class Element>
__global__ void __launch_bounds__(kMaxBlockThreads) normalize(const __grid_constant__ Norm norm) {
  const int row = blockIdx.x;
  // At decode, this kernel and the next then fetch their weights while the last one ends.
  arch::admit_next_kernel();
  for_each_pack(row == 0 ? norm.width : 0, [&](int, int col, bool is_inside) {
    if (is_inside && norm.weight) arch::prefetch_l2(norm.weight.at(col));
  });
  arch::wait_for_previous_kernel();
  Pack<Element> inputs[kNormPacks], addends[kNormPacks];
  for_each_pack(norm.width, [&](int pack, int col, bool is_inside) {
    inputs[pack].load(norm.input, norm.input.offset(row) + col, is_inside);
    addends[pack].load(norm.addend, norm.addend.offset(row) + col, is_inside);
  });

  BlockSum<1> block_sum;
  const auto mean_of = [&](auto term) {
    float sum = 0;
    for_each_pack(norm.width, [&](int pack, int, bool is_inside) {
      const Floats x = inputs[pack].widen(norm.input);
      TORCHLASS_UNROLL
      for (int i = 0; i < kPackWidth && is_inside; ++i) sum += term(x[i]);
    });
    return block_sum({sum})[0] / norm.width;
  };
  const float mean = norm.centers ? mean_of([](float x) { return x; }) : 0;
  const float scale =
      rsqrtf(mean_of([=](float x) { return (x - mean) * (x - mean); }) + norm.epsilon);
  if (norm.statistics && threadIdx.x == 0) norm.statistics[row] = {mean, scale};
  if (!norm.output) return;

  for_each_pack(norm.width, [&](int pack, int col, bool is_inside) {
    if (!is_inside) return;
    const Floats factors =
        factors_of(Pack<Element>::read(norm.weight, col), norm.weight, norm.weight_offset);
    const Floats bias = Pack<Element>::read(norm.bias, col),
                 addend = addends[pack].widen(norm.addend);
    Floats y = inputs[pack].widen(norm.input);
    TORCHLASS_UNROLL
    for (int i = 0; i < kPackWidth; ++i)
      y[i] = fmaf((y[i] - mean) * scale, factors[i], bias[i]) + addend[i];
    Pack<Element>::write(norm.output, norm.output.offset(row) + col, y);
  });
}

// Blocks take the rows in turn. `of_weight` and `of_bias` get a row from each, as its Shares.
template <class Element>
__global__ void __launch_bounds__(kMaxBlockThreads)
    normalize_backward(const __grid_constant__ NormGradient params) {
  const Norm& norm = params.norm;
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();
  Floats of_weight[kNormPacks]{}, of_bias[kNormPacks]{};
  BlockSum<2> block_sum;

  TORCHLASS_NO_UNROLL
  for (int64_t row = blockIdx.x; row < norm.rows; row += gridDim.x) {
    const auto [mean, scale] = norm.statistics[row];
    Pack<Element> inputs[kNormPacks], gradients[kNormPacks], addends[kNormPacks];
    for_each_pack(norm.width, [&](int pack, int col, bool is_inside) {
      const auto fetch = [&](Pack<Element>& into, const Rows& rows) {
        into.load(rows, rows.offset(row) + col, is_inside);
        if (rows && is_inside && row + gridDim.x < norm.rows)
          arch::prefetch_l2(into.address(rows, rows.offset(row + gridDim.x) + col));
      };
      fetch(inputs[pack], norm.input), fetch(gradients[pack], params.gradient);
      fetch(addends[pack], norm.addend);
    });

    Floats normal[kNormPacks], weighted[kNormPacks];
    Array<float, 2> sums{};
    for_each_pack(norm.width, [&](int pack, int col, bool is_inside) {
      const Floats x = inputs[pack].widen(norm.input), dy = gradients[pack].widen(params.gradient);
      const Floats factors = factors_of(Pack<Element>::read(norm.weight, col, is_inside),
                                        norm.weight, norm.weight_offset);
      TORCHLASS_UNROLL
      for (int i = 0; i < kPackWidth; ++i) {
        normal[pack][i] = (x[i] - mean) * scale, weighted[pack][i] = dy[i] * factors[i];
        of_weight[pack][i] += dy[i] * normal[pack][i], of_bias[pack][i] += dy[i];
        sums[0] += weighted[pack][i], sums[1] += weighted[pack][i] * normal[pack][i];
      }
      if (!params.result || !is_inside) return;
      Floats y = Pack<Element>::read(norm.bias, col);
      TORCHLASS_UNROLL
      for (int i = 0; i < kPackWidth; ++i) y[i] = fmaf(normal[pack][i], factors[i], y[i]);
      Pack<Element>::write(params.result, params.result.offset(row) + col, y);
    });
    if (!norm.output) continue;

    sums = block_sum(sums);
    const float level = norm.centers ? sums[0] / norm.width : 0, tilt = sums[1] / norm.width;
    for_each_pack(norm.width, [&](int pack, int col, bool is_inside) {
      Floats dx = addends[pack].widen(norm.addend);
      TORCHLASS_UNROLL
      for (int i = 0; i < kPackWidth; ++i)
        dx[i] += scale * (weighted[pack][i] - level - tilt * normal[pack][i]);
      if (is_inside) Pack<Element>::write(norm.output, norm.output.offset(row) + col, dx);
    });
  }

  for_each_pack(norm.width, [&](int pack, int col, bool is_inside) {
    const auto share = [&](const Rows& partials, const Floats& sums) {
      if (partials && is_inside) AnyPack::write(partials, partials.offset(blockIdx.x) + col, sums);
    };
    share(params.of_weight, of_weight[pack]), share(params.of_bias, of_bias[pack]);
  });
}

}  // namespace torchlass::pass
