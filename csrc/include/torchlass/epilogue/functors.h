// The built-in output functors. Arity counts accumulators, row vectors, column vectors, sources and
// outputs.
#pragma once

#include "torchlass/epilogue/output_op.h"

namespace torchlass::epilogue {

// alpha * accumulator + bias + beta * source
struct LinearCombination : Arity<1, 1, 0, 1, 1> {
  static constexpr bool kCheap = true;

  template <class Body>
  static TORCHLASS_HOST_DEVICE void specialise(const Params& params, Body body) {
    body([&](const Inputs& in) -> Outputs {
      return {
          fmaf(params.alpha, in.accumulator[0], fmaf(params.beta, in.source[0], in.row_vector[0]))};
    });
  }
};

// Gives `Formula::apply` the activation that the params name.
template <class Formula, class FormulaArity>
struct WithActivation : FormulaArity {
  template <class Body>
  static TORCHLASS_HOST_DEVICE void specialise(const Scalars& params, Body body) {
    with_activation(params.activation, [&](auto activation) {
      body([=](const auto& in) { return Formula::apply(in, activation); });
    });
  }
};

// Outputs activation(accumulator + bias) + residual, and the pre-activation.
struct BiasActivation : WithActivation<BiasActivation, Arity<1, 1, 0, 1, 2>> {
  static TORCHLASS_HOST_DEVICE Outputs apply(const Inputs& in, auto activation) {
    const float pre = in.accumulator[0] + in.row_vector[0];
    return {activation(pre).value + in.source[0], pre};
  }
};

// The accumulator is the activation's gradient, and the source the pre-activation. Outputs the
// pre-activation's gradient, and the activation again, so that forward need not keep it.
struct ActivationGradient : WithActivation<ActivationGradient, Arity<1, 0, 0, 1, 2>> {
  static TORCHLASS_HOST_DEVICE Outputs apply(const Inputs& in, auto activation) {
    const Activated result = activation(in.source[0], in.accumulator[0]);
    return {result.gradient, result.value};
  }
};

// Outputs activation(gate) * up, gate and up.
struct Gated : WithActivation<Gated, Arity<2, 2, 0, 0, 3>> {
  static TORCHLASS_HOST_DEVICE Outputs apply(const Inputs& in, auto activation) {
    const float gate = in.accumulator[0] + in.row_vector[0],
                up = in.accumulator[1] + in.row_vector[1];
    return {activation(gate).value * up, gate, up};
  }
};

// The accumulator is the product's gradient, and the sources are gate and up. Outputs their
// gradients, and the product again.
struct GatedGradient : WithActivation<GatedGradient, Arity<1, 0, 0, 2, 3>> {
  static TORCHLASS_HOST_DEVICE Outputs apply(const Inputs& in, auto activation) {
    const float gradient = in.accumulator[0], up = in.source[1];
    const Activated gate = activation(in.source[0], gradient * up);
    return {gate.gradient, gradient * gate.value, gate.value * up};
  }
};

}  // namespace torchlass::epilogue
