// A branch is scaled and added to the residual stream, and the gradients of that.
#pragma once

#include "torchlass/pass/row_team.h"

namespace torchlass::pass {

// Eight bytes of dropout's mask, each of which is 0 or 1.
class MaskPack {
 public:
  TORCHLASS_DEVICE void load(const Summand& summand, const Place& place) {
    bytes_ = 0x0101010101010101;
    if (!summand.mask || !place.is_inside) return;
    bytes_ = *reinterpret_cast<const uint64_t*>(summand.mask + place.row * place.width + place.col);
  }

  TORCHLASS_DEVICE Floats apply(const Summand& summand, Floats values) const {
    TORCHLASS_UNROLL
    for (int i = 0; i < kPackWidth; ++i) values[i] *= bytes_ >> 8 * i & 1 ? summand.factor : 0;
    return values;
  }

 private:
  uint64_t bytes_;
};

struct ResidualParams {
  Residual residual;
  Teams teams;
};

// A team has one row.
template <class Element>
__global__ void __launch_bounds__(kMaxBlockThreads)
    add_residual(const __grid_constant__ ResidualParams params) {
  const Residual& residual = params.residual;
  const Summand& summand = residual.summand;
  const Teams& teams = params.teams;
  if (teams.index() >= teams.count) return;
  const int row = teams.index(), sample = row / (residual.rows / residual.samples);
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();
  Pack<Element> streams[kRowPacks], branches[kRowPacks], scales[kRowPacks];
  for_each_pack<kRowPacks>(teams, row, residual.width, [&](int pack, const Place& place) {
    streams[pack].load(residual.stream, place.in(residual.stream), place.is_inside);
    branches[pack].load(summand.branch, place.in(summand.branch), place.is_inside);
    scales[pack].load(residual.scale, place.in(residual.scale, sample), place.is_inside);
  });
  for_each_pack<kRowPacks>(teams, row, residual.width, [&](int pack, const Place& place) {
    const Floats branch = branches[pack].widen(summand.branch),
                 scale = factors_of(scales[pack].widen(residual.scale), residual.scale, 0);
    Floats sum = streams[pack].widen(residual.stream);
    TORCHLASS_UNROLL
    for (int i = 0; i < kPackWidth; ++i)
      sum[i] = fmaf(branch[i], summand.factor * scale[i], sum[i]);
    if (place.is_inside) Pack<Element>::write(summand.sum, place.in(summand.sum), sum);
  });
}

struct ResidualGradientParams {
  Residual residual;
  Turns turns;
};

// Each team writes its partial sums to a row of `of_scale`. See Shares.
template <class Element>
__global__ void __launch_bounds__(kMaxBlockThreads)
    add_residual_backward(const __grid_constant__ ResidualGradientParams params) {
  const Residual& residual = params.residual;
  const Summand& summand = residual.summand;
  const Turns& turns = params.turns;
  if (turns.index() >= turns.count) return;
  const int sample = turns.sample();
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();
  Floats of_scale[kRowPacks]{};

  TORCHLASS_NO_UNROLL
  for (uint32_t row = turns.first(sample), end = turns.end(sample); row < end;
       row += turns.sample_teams) {
    Pack<Element> gradients[kRowPacks], branches[kRowPacks];
    MaskPack masks[kRowPacks];
    for_each_pack<kRowPacks>(turns, row, residual.width, [&](int pack, const Place& place) {
      gradients[pack].load(residual.gradient, place.in(residual.gradient), place.is_inside);
      branches[pack].load(summand.branch, place.in(summand.branch), place.is_inside);
      masks[pack].load(summand, place);
    });
    for_each_pack<kRowPacks>(turns, row, residual.width, [&](int pack, const Place& place) {
      if (!place.is_inside) return;
      const Floats branch = branches[pack].widen(summand.branch);
      const Floats scale = factors_of(
          Pack<Element>::read(residual.scale, place.in(residual.scale, sample)), residual.scale, 0);
      Floats dy = masks[pack].apply(summand, gradients[pack].widen(residual.gradient));
      TORCHLASS_UNROLL
      for (int i = 0; i < kPackWidth; ++i)
        of_scale[pack][i] += dy[i] * branch[i], dy[i] *= scale[i];
      if (summand.of_branch)
        Pack<Element>::write(summand.of_branch, place.in(summand.of_branch), dy);
    });
  }
  write_share(turns, residual.of_scale, residual.width, of_scale);
}

}  // namespace torchlass::pass
