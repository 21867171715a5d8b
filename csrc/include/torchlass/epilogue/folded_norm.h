// RMSNorm between two GEMMs, with no pass of its own. A row's factor commutes with the second GEMM,
// so that multiplies the stream times the norm's weight, and its epilogue applies the factor.
#pragma once

#include "torchlass/epilogue/functors.h"

namespace torchlass::epilogue {

// The stream, that times the weight, and what sums to a row's mean square plus epsilon. The scalars
// are one and epsilon, each over the width.
struct Weighting : Elementwise<Weighting> {
  static constexpr bool kCheap = true;

  static TORCHLASS_HOST_DEVICE Values<3> element(const Scalars& scalars, float sum, float weight,
                                                 float residual) {
    const float stream = sum + residual;
    return {stream, stream * weight, fmaf(stream * scalars.user[0], stream, scalars.user[1])};
  }
};

struct NormedGated : WithActivation<NormedGated> {
  static TORCHLASS_HOST_DEVICE Values<3> element(auto activation, float gate_sum, float up_sum,
                                                 float mean_square) {
    const float factor = arch::reciprocal_root(mean_square);
    const float gate = gate_sum * factor, up = up_sum * factor;
    return {activation(gate).value * up, gate, up};
  }
};

// GatedGradient, for the sums before their factor. The norm's backward needs each row's sum of its
// result times that result's gradient, which equals the same sum over the pre-activations.
struct NormedGatedGradient : WithActivation<NormedGatedGradient> {
  static TORCHLASS_HOST_DEVICE Values<4> element(auto activation, float gradient, float mean_square,
                                                 float gate, float up) {
    const float factor = arch::reciprocal_root(mean_square);
    const Values<3> found = GatedGradient::element(activation, gradient * factor, gate, up);
    return {found[0], found[1], found[2], fmaf(found[0], gate, found[1] * up) * factor};
  }
};

// The stream's gradient, and what sums to the weight's. `tilt` is the last functor's sum, and the
// scalar is one over the width.
struct WeightingGradient : Elementwise<WeightingGradient> {
  static TORCHLASS_HOST_DEVICE Values<2> element(const Scalars& scalars, float gradient,
                                                 float weight, float tilt, float stream,
                                                 float addend) {
    return {fmaf(gradient, weight, fmaf(-tilt * scalars.user[0], stream, addend)),
            gradient * stream};
  }
};

// For a float32 stream. The GEMMs before it read the second copy, which has 16 bits.
struct RoundingWeightingGradient : Elementwise<RoundingWeightingGradient> {
  static TORCHLASS_HOST_DEVICE Values<3> element(const Scalars& scalars, auto... inputs) {
    const Values<2> found = WeightingGradient::element(scalars, inputs...);
    return {found[0], found[0], found[1]};
  }
};

}  // namespace torchlass::epilogue
