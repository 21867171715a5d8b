// The functors of grouped GEMMs.
#pragma once

#include "torchlass/epilogue/functors.h"

namespace torchlass::epilogue {

struct Biased : Elementwise<Biased> {
  static constexpr bool kCheap = true;

  static TORCHLASS_HOST_DEVICE Values<1> element(const Scalars&, float sum, float bias) {
    return {sum + bias};
  }
};

// Gated, with the registers of its biases to spare.
struct UnbiasedGated : WithActivation<UnbiasedGated> {
  static TORCHLASS_HOST_DEVICE Values<3> element(auto activation, float gate, float up) {
    return {activation(gate).value * up, gate, up};
  }
};

// GatedGradient for a row that the router weighted. The last result sums to that weight's gradient.
struct RoutedGradient : WithActivation<RoutedGradient> {
  static TORCHLASS_HOST_DEVICE Values<4> element(auto activation, float gradient, float weight,
                                                 float gate, float up) {
    const float weighted = gradient * weight;
    const Activated gated = activation(gate, weighted * up);
    const float hidden = gated.value * up;
    return {gated.gradient, weighted * gated.value, weight * hidden, gradient * hidden};
  }
};

}  // namespace torchlass::epilogue
