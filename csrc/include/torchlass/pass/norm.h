// RMSNorm and LayerNorm, and their gradients. A team holds a row in registers, so each tensor
// moves once. A `Fusion` is one of norm_fusions.h.
#pragma once

#include "torchlass/arch/memory.h"
#include "torchlass/pass/norm_fusions.h"

namespace torchlass::pass {

template <class Fusion>
struct NormParams {
  Norm norm;
  typename Fusion::Params fused;
  Teams teams;
};

// A team has one row. `Element` is the type of all the tensors, or AnyType.
template <class Element, class Fusion>
__global__ void __launch_bounds__(kMaxBlockThreads)
    normalize(const __grid_constant__ NormParams<Fusion> params) {
  constexpr int kPacks = Fusion::kPacks;
  const Norm& norm = params.norm;
  const Teams& teams = params.teams;
  if (teams.index() >= teams.count) return;
  const int row = teams.index(),
            sample = Fusion::kHasSamples ? row / (norm.rows / norm.samples) : 0;
  const auto each_pack = [&](auto body) { for_each_pack<kPacks>(teams, row, norm.width, body); };
  // At decode, this kernel and the next then fetch their weights while the last one ends.
  arch::admit_next_kernel();
  each_pack([&](int, const Place& place) {
    if (row == 0 && place.is_inside && norm.weight) arch::prefetch_l2(norm.weight.at(place.col));
  });
  arch::wait_for_previous_kernel();
  Pack<Element> inputs[kPacks], addends[kPacks];
  Fusion fusions[kPacks];
  each_pack([&](int pack, const Place& place) {
    inputs[pack].load(norm.input, place.in(norm.input), place.is_inside);
    addends[pack].load(norm.addend, place.in(norm.addend), place.is_inside);
    fusions[pack].load(params.fused, place);
  });
  const auto input = [&](int pack) {
    return fusions[pack].input(params.fused, inputs[pack].widen(norm.input));
  };

  TeamSum<1> team_sum;
  const auto mean_of = [&](auto term) {
    float sum = 0;
    each_pack([&](int pack, const Place& place) {
      const Floats x = input(pack);
      TORCHLASS_UNROLL
      for (int i = 0; i < kPackWidth && place.is_inside; ++i) sum += term(x[i]);
    });
    return team_sum(teams, {sum})[0] / norm.width;
  };
  const float mean = norm.centers ? mean_of([](float x) { return x; }) : 0;
  const float scale =
      rsqrtf(mean_of([=](float x) { return (x - mean) * (x - mean); }) + norm.epsilon);
  if (norm.statistics && teams.rank() == 0) norm.statistics[row] = {mean, scale};
  if (!norm.output) return;

  each_pack([&](int pack, const Place& place) {
    if (!place.is_inside) return;
    const Floats factors =
        factors_of(Pack<Element>::read(norm.weight, place.in(norm.weight, sample)), norm.weight,
                   norm.weight_offset);
    const Floats x = input(pack), addend = addends[pack].widen(norm.addend);
    Floats y = Pack<Element>::read(norm.bias, place.in(norm.bias, sample));
    TORCHLASS_UNROLL
    for (int i = 0; i < kPackWidth; ++i)
      y[i] = fmaf((x[i] - mean) * scale, factors[i], y[i]) + addend[i];
    Pack<Element>::write(norm.output, place.in(norm.output),
                         fusions[pack].output(params.fused, place, x, y));
  });
}

template <class Fusion>
struct NormGradientParams : NormGradient {
  typename Fusion::Params fused;
  Turns turns;
};

// Each team writes its partial sums to a row of `of_weight` and of `of_bias`. See Shares.
template <class Element, class Fusion>
__global__ void __launch_bounds__(kMaxBlockThreads)
    normalize_backward(const __grid_constant__ NormGradientParams<Fusion> params) {
  constexpr int kPacks = Fusion::kPacks;
  const Norm& norm = params.norm;
  const Turns& turns = params.turns;
  if (turns.index() >= turns.count) return;
  const int sample = Fusion::kHasSamples ? turns.sample() : 0;
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();
  Floats of_weight[kPacks]{}, of_bias[kPacks]{};
  TeamSum<2> team_sum;

  TORCHLASS_NO_UNROLL
  for (uint32_t row = turns.first(sample), end = turns.end(sample); row < end;
       row += turns.sample_teams) {
    const auto each_pack = [&](auto body) { for_each_pack<kPacks>(turns, row, norm.width, body); };
    const uint32_t next = row + turns.sample_teams;
    const auto [mean, scale] = norm.statistics[row];
    Pack<Element> inputs[kPacks], gradients[kPacks], addends[kPacks];
    Fusion fusions[kPacks];
    each_pack([&](int pack, const Place& place) {
      const auto fetch = [&](Pack<Element>& into, const Rows& rows) {
        into.load(rows, place.in(rows), place.is_inside);
        if (rows && place.is_inside && next < end)
          arch::prefetch_l2(into.address(rows, place.in(rows, next)));
      };
      fetch(inputs[pack], norm.input), fetch(gradients[pack], params.gradient);
      fetch(addends[pack], norm.addend);
      fusions[pack].load_for_backward(params.fused, place);
    });

    Floats normal[kPacks], weighted[kPacks];
    Array<float, 2> sums{};
    each_pack([&](int pack, const Place& place) {
      const auto vector = [&](const Rows& rows) {
        return Pack<Element>::read(rows, place.in(rows, sample), place.is_inside);
      };
      const Floats x = inputs[pack].widen(norm.input);
      const Floats factors = factors_of(vector(norm.weight), norm.weight, norm.weight_offset);
      TORCHLASS_UNROLL
      for (int i = 0; i < kPackWidth; ++i) normal[pack][i] = (x[i] - mean) * scale;
      const auto result = [&] {
        Floats y = vector(norm.bias);
        TORCHLASS_UNROLL
        for (int i = 0; i < kPackWidth; ++i) y[i] = fmaf(normal[pack][i], factors[i], y[i]);
        return y;
      };
      const Floats dy = fusions[pack].gradient(params.fused, place,
                                               gradients[pack].widen(params.gradient), result);
      TORCHLASS_UNROLL
      for (int i = 0; i < kPackWidth; ++i) {
        weighted[pack][i] = dy[i] * factors[i];
        of_weight[pack][i] += dy[i] * normal[pack][i], of_bias[pack][i] += dy[i];
        sums[0] += weighted[pack][i], sums[1] += weighted[pack][i] * normal[pack][i];
      }
      if (params.result && place.is_inside)
        Pack<Element>::write(params.result, place.in(params.result), result());
    });
    if (!norm.output) continue;

    sums = team_sum(turns, sums);
    const float level = norm.centers ? sums[0] / norm.width : 0, tilt = sums[1] / norm.width;
    each_pack([&](int pack, const Place& place) {
      Floats dx = addends[pack].widen(norm.addend);
      TORCHLASS_UNROLL
      for (int i = 0; i < kPackWidth; ++i)
        dx[i] += scale * (weighted[pack][i] - level - tilt * normal[pack][i]);
      if (!place.is_inside) return;
      Pack<Element>::write(norm.output, place.in(norm.output), dx);
      fusions[pack].take_input_gradient(params.fused, place, dx);
    });
  }
  write_share(turns, params.of_weight, norm.width, of_weight);
  write_share(turns, params.of_bias, norm.width, of_bias);
}

}  // namespace torchlass::pass
