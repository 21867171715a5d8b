// What the quantizer rounds. A source fetches a square's inputs into its stage, and computes a
// patch of each result from them. It calls `release` once it has read the stage.
#pragma once

#include "torchlass/pass/patch.h"

namespace torchlass::pass {

// `Element` is the type of all inputs that are not in FP8, and of a norm's result.
template <class Element>
class GivenSource {
  static constexpr bool kIsAny = std::is_same_v<Element, AnyType>;

 public:
  using Work = GivenMatrices;
  using Stage = typename DensePatch<Element>::Stage;
  static constexpr int kResults = 1, kBlocksPerSm = 2;

  static TORCHLASS_DEVICE void fetch(const Work& work, PatchPlace place, Stage& stage) {
    DensePatch<Element>::fetch(work.inputs[place.matrix], place, stage);
    const KnownNorm& norm = work.norm;
    if (!norm.statistics || place.rows_inside() <= 0) return;
    arch::prefetch_l1(norm.statistics + place.first().row);
    if (norm.weight) arch::prefetch_l1(norm.weight.at(place.first().col));
    if (norm.bias) arch::prefetch_l1(norm.bias.at(place.first().col));
  }

  static TORCHLASS_DEVICE void compute(const Work& work, PatchPlace place, const Stage& stage,
                                       Patch (&results)[kResults], auto release) {
    results[0] = DensePatch<Element>(stage).widen(work.inputs[place.matrix]);
    release();
    if (work.norm.statistics && place.rows_inside() > 0) normalize(results[0], work.norm, place);
  }

  static TORCHLASS_DEVICE Rounded destination(const Work& work, PatchPlace place, int) {
    return work.results[place.matrix];
  }

 private:
  static TORCHLASS_DEVICE void normalize(Patch& patch, const KnownNorm& norm, PatchPlace place) {
    const Coord first = place.first();
    const int rows = place.rows_inside();
    const Floats factors =
        factors_of(Pack<Element>::read(norm.weight, first.col), norm.weight, norm.weight_offset);
    const Floats bias = Pack<Element>::read(norm.bias, first.col);
    // With no branch around them, these loads are under way together.
    patch.for_each([&](float& x, int row, int col) {
      const auto [mean, scale] = norm.statistics[first.row + smaller(row, rows - 1)];
      x = fmaf((x - mean) * scale, factors[col], bias[col]);
    });
    if (rows < kPatchSide) patch.for_each([&](float& x, int row, int) { x = row < rows ? x : 0; });
    if constexpr (kIsAny) {
      if (norm.type == Type::kBFloat16) round_to<bfloat16>(patch);
      if (norm.type == Type::kFloat16) round_to<float16>(patch);
    } else {
      round_to<Element>(patch);
    }
  }

  // Rounding pairs is several times as fast as rounding each value.
  template <class Half>
  static TORCHLASS_DEVICE void round_to(Patch& patch) {
    patch.for_each([&](float& x, int row, int col) {
      if (col % 2) return;
      float& next = patch.values[row][col + 1];
      const uint32_t pair = Numeric<Half>::pack(x, next);
      x = Numeric<Half>::unpack(pair, 0), next = Numeric<Half>::unpack(pair, 1);
    });
  }
};

template <class Element>
class HiddenSource {
 public:
  using Work = HiddenLayer;
  struct Stage {
    typename DensePatch<Element>::Stage pre, up;
  };
  // With float32 inputs, two blocks' stages do not fit in an SM.
  static constexpr int kResults = 1, kBlocksPerSm = std::is_same_v<Element, AnyType> ? 1 : 2;

  static TORCHLASS_DEVICE void fetch(const Work& work, PatchPlace place, Stage& stage) {
    DensePatch<Element>::fetch(work.pre, place, stage.pre);
    if (work.up) DensePatch<Element>::fetch(work.up, place, stage.up);
  }

  // Every activation of zero is zero, so the result is zero past an edge.
  static TORCHLASS_DEVICE void compute(const Work& work, PatchPlace place, const Stage& stage,
                                       Patch (&results)[kResults], auto release) {
    // `up` is read twice, since the registers cannot hold it beside `pre`.
    if (work.keeps[1]) DensePatch<Element>(stage.up).widen(work.up).keep(work.keeps[1], place);
    Patch& hidden = results[0] = DensePatch<Element>(stage.pre).widen(work.pre);
    if (work.keeps[0]) hidden.keep(work.keeps[0], place);
    epilogue::with_activation(work.activation, [&](auto function) {
      hidden.for_each([&](float& x, int, int) { x = function(x).value; });
    });
    if (work.up) {
      const Patch up = DensePatch<Element>(stage.up).widen(work.up);
      hidden.for_each([&](float& x, int row, int col) { x *= up.values[row][col]; });
    }
    release();
  }

  static TORCHLASS_DEVICE Rounded destination(const Work& work, PatchPlace, int) {
    Rounded strips{.plain = work.result};
    strips.plain.scale_rows = 1;
    return strips;
  }
};

// It reads the inputs and takes the activation once for all three results.
template <class Element>
class GradientSource {
 public:
  using Work = HiddenGradients;
  struct Stage {
    typename DensePatch<Element>::Stage gradient;
    KeptPatch::Stage pre, up;
  };
  static constexpr int kResults = 3, kBlocksPerSm = 1;

  static TORCHLASS_DEVICE void fetch(const Work& work, PatchPlace place, Stage& stage) {
    DensePatch<Element>::fetch(work.gradient, place, stage.gradient);
    KeptPatch::fetch(work.pre, place, stage.pre);
    work.up ? KeptPatch::fetch(work.up, place, stage.up) : KeptPatch::fill_with_ones(stage.up);
  }

  // Past an edge an activation is zero, and a slope meets a gradient of zero.
  static TORCHLASS_DEVICE void compute(const Work& work, PatchPlace, const Stage& stage,
                                       Patch (&results)[kResults], auto release) {
    const DensePatch<Element> given(stage.gradient);
    const KeptPatch pres(stage.pre), ups(stage.up);
    release();
    Patch &of_pre = results[0], &of_up = results[1], &layer = results[2];
    epilogue::with_activation(work.activation, [&](auto function) {
      layer.for_each([&](float& x, int row, int col) {
        const epilogue::Activated activated = function(pres.at(row, col), 1);
        x = activated.value, of_pre.values[row][col] = activated.gradient;
      });
    });
    of_up = given.widen(work.gradient);
    layer.for_each([&](float& x, int row, int col) {
      const float gradient = of_up.values[row][col], up = ups.at(row, col);
      of_pre.values[row][col] = of_pre.values[row][col] * gradient * up;
      of_up.values[row][col] = x * gradient;
      x *= up;
    });
  }

  static TORCHLASS_DEVICE Rounded destination(const Work& work, PatchPlace, int result) {
    Rounded to = result == 0   ? work.of_pre
                 : result == 1 ? work.of_up
                               : Rounded{.transposed = work.transposed_layer};
    to.plain.scale_rows = to.transposed.scale_rows = result < 2 ? 1 : kScaleBlock;
    return to;
  }
};

}  // namespace torchlass::pass
