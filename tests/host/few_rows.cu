// The kernel for a few rows: how its threads' sums meet, and where its units lie.
#include <set>
#include <tuple>

#include "harness.h"
#include "torchlass/gemm/chosen_experts.h"
#include "torchlass/gemm/normed.h"

using namespace torchlass;
using namespace torchlass::gemm;
using namespace torchlass::test;

using Hidden = HiddenWeights<bfloat16>;
using Output = OutputWeights<bfloat16>;
using NormedSums = NormedWeights<WideFormat>::Sums;
using ThinSums = PartSums<8, 16, 1, 8>;
using DotSums = PartSums<4, 8, 1, 64>;
using GatedDotSums = PartSums<4, 4, 2, 64>;

// `sums` holds `pattern(part, {row, weight_row})`.
template <class Sums>
void check_totals(const Sums& sums) {
  std::set<std::pair<int, int>> elements;
  for (int first = 0; first < Sums::kAdders; first += Sums::kLanes) {
    const Coord at = Sums::element_of(first);
    CHECK(at.col < Sums::kCols && elements.insert({at.row, at.col}).second);
    for (int i = 0; i < Sums::Totals::kSize; ++i) {
      float found = 0, expected = 0;
      for (int lane = 0; lane < Sums::kLanes; ++lane) found += sums.share_of(first + lane)[i];
      for (int part = 0; part < Sums::kParts; ++part)
        expected += pattern(part, at + Coord{0, i * Sums::kCols});
      CHECK(found == expected);
    }
  }
}

template <class Sums>
void each_part_is_added_once() {
  Sums sums;
  const Coord extent{Sums::element_of(Sums::kAdders - 1).row + 1, Sums::kWeightRows};
  reference::for_each_coord(Sums::kParts, extent, [&](int part, Coord at) {
    sums.at(part, at.row, at.col) = pattern(part, at);
  });
  check_totals(sums);
}

template <class Sums>
void a_warps_parts_lie_on_different_banks() {
  Sums sums;
  for (int first = 0; first < Sums::kParts; first += kWarpSize) {
    std::set<int> banks;
    for (int lane = 0; lane < kWarpSize; ++lane)
      banks.insert((&sums.at(first + lane, 0, 1) - &sums.at(0, 0, 0)) % 32);
    CHECK(banks.size() == kWarpSize);
  }
}

template <class Sums>
void fragments_land_where_the_ptx_manual_says() {
  Sums sums;
  for (int thread = 0; thread < Sums::kParts * kWarpSize; ++thread) {
    const int lane = thread % kWarpSize;
    WarpSums<bfloat16> fragment;
    for (int i = 0; i < 4; ++i) {
      const Coord at{lane / 4 + 8 * (i / 2), 2 * (lane % 4) + i % 2};
      fragment.sums[i] = pattern(thread / kWarpSize, at.transposed_if(true));
    }
    fragment.put(sums, thread);
  }
  check_totals(sums);
}

template <class Sums>
void for_each_target(const auto& finish, auto body) {
  for (int unit = 0; unit < finish.units; ++unit) {
    for (int adder = 0; adder < Sums::kAdders; adder += Sums::kLanes) {
      const auto target = finish.target(unit, Sums::element_of(adder));
      if (target.is_inside) body(target);
    }
  }
}

void units_cover_layers_that_end_inside_one() {
  NormedLayers args{.rows = 3, .depth = 64, .count = 3};
  args.layers[0].pairs = 17, args.layers[1].pairs = 8, args.layers[2].pairs = 1;
  std::set<std::tuple<int, int, int>> seen;
  for_each_target<NormedSums>(WeightStream<WideFormat>::params_of(args), [&](const auto& to) {
    CHECK(to.layer < args.count && to.pair < args.layers[to.layer].pairs && to.row < args.rows);
    CHECK(seen.insert({to.layer, to.pair, to.row}).second);
  });
  CHECK(seen.size() == 3 * (17 + 8 + 1));
}

template <class Weights>
void units_cover_the_experts_result(Coord extent) {
  const typename Weights::Params finish(
      {.tokens = 3, .top_k = 2, .experts = 5, .features = 40, .width = 24});
  std::set<std::pair<int, int>> seen;
  for_each_target<typename Weights::Sums>(finish, [&](Coord at) {
    CHECK(at.row < extent.row && at.col < extent.col && seen.insert({at.row, at.col}).second);
  });
  CHECK(seen.size() == extent.row * extent.col);
}

int main() {
  each_part_is_added_once<DotSums>();
  each_part_is_added_once<GatedDotSums>();
  each_part_is_added_once<Hidden::Sums>();
  each_part_is_added_once<Output::Sums>();
  a_warps_parts_lie_on_different_banks<DotSums>();
  a_warps_parts_lie_on_different_banks<GatedDotSums>();
  a_warps_parts_lie_on_different_banks<Hidden::Sums>();
  a_warps_parts_lie_on_different_banks<Output::Sums>();
  fragments_land_where_the_ptx_manual_says<ThinSums>();
  fragments_land_where_the_ptx_manual_says<NormedSums>();
  units_cover_layers_that_end_inside_one();
  units_cover_the_experts_result<Hidden>({6, 24});
  units_cover_the_experts_result<Output>({3, 40});
}
