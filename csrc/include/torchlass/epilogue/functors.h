// The built-in functors. torchlass/_spec/families.py gives each its loads and stores.
#pragma once

#include "torchlass/epilogue/op.h"

namespace torchlass::epilogue {

// For a functor whose `element` takes one value of each input, and returns one of each result.
template <class Derived>
struct Elementwise {
  // Whether it is short enough for a driver to hold several copies of it.
  static constexpr bool kCheap = false;

#pragma nv_exec_check_disable
  static TORCHLASS_HOST_DEVICE void choose(const Scalars& scalars, auto body) { body(scalars); }

#pragma nv_exec_check_disable
  template <int kSize>
  static TORCHLASS_HOST_DEVICE auto apply(const auto& choice, const Place<kSize>&,
                                          const auto&... in) {
    Array<Fragment<kSize>, decltype(Derived::element(choice, in[0]...))::kSize> results;
    TORCHLASS_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const auto values = Derived::element(choice, in[i]...);
      TORCHLASS_UNROLL
      for (int r = 0; r < results.kSize; ++r) results[r][i] = values[r];
    }
    return results;
  }
};

template <int kCount>
using Values = Array<float, kCount>;

struct LinearCombination : Elementwise<LinearCombination> {
  static constexpr bool kCheap = true;

  static TORCHLASS_HOST_DEVICE Values<1> element(const Scalars& scalars, float sum, float bias,
                                                 float source) {
    return {fmaf(scalars.alpha, sum, fmaf(scalars.beta, source, bias))};
  }
};

// Its choice is the activation that the scalars name.
template <class Derived>
struct WithActivation : Elementwise<Derived> {
#pragma nv_exec_check_disable
  static TORCHLASS_HOST_DEVICE void choose(const Scalars& scalars, auto body) {
    with_activation(scalars.activation, body);
  }
};

// The result, and the pre-activation.
struct BiasActivation : WithActivation<BiasActivation> {
  static TORCHLASS_HOST_DEVICE Values<2> element(auto activation, float sum, float bias,
                                                 float residual) {
    return {activation(sum + bias).value + residual, sum + bias};
  }
};

// The pre-activation's gradient, and the activation again, so that forward need not keep it.
struct ActivationGradient : WithActivation<ActivationGradient> {
  static TORCHLASS_HOST_DEVICE Values<2> element(auto activation, float gradient, float pre) {
    const Activated result = activation(pre, gradient);
    return {result.gradient, result.value};
  }
};

// activation(gate) * up, gate and up.
struct Gated : WithActivation<Gated> {
  static TORCHLASS_HOST_DEVICE Values<3> element(auto activation, float gate_sum, float up_sum,
                                                 float gate_bias, float up_bias) {
    const float gate = gate_sum + gate_bias, up = up_sum + up_bias;
    return {activation(gate).value * up, gate, up};
  }
};

// The gradients of gate and up, and their product again.
struct GatedGradient : WithActivation<GatedGradient> {
  static TORCHLASS_HOST_DEVICE Values<3> element(auto activation, float gradient, float gate,
                                                 float up) {
    const Activated gated = activation(gate, gradient * up);
    return {gated.gradient, gradient * gated.value, gated.value * up};
  }
};

}  // namespace torchlass::epilogue
