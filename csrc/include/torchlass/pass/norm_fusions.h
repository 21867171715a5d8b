// What a norm's kernels may do on either side of the norm. A thread has one of these for each pack.
#pragma once

#include "torchlass/pass/residual.h"

namespace torchlass::pass {

// The norm by itself. The others replace some of these steps.
template <class Element>
struct Alone {
  struct Params {};
  // The packs of a row that a thread holds. A fusion that loads another tensor has room for one.
  static constexpr int kPacks = kRowPacks;
  static constexpr bool kHasSamples = false;

  TORCHLASS_DEVICE void load(const auto&, const Place&) {}
  // What is normalised, given the norm's `input`.
  TORCHLASS_DEVICE Floats input(const auto&, const Floats& loaded) const { return loaded; }
  // What is written, given that and its norm.
  TORCHLASS_DEVICE Floats output(const auto&, const Place&, const Floats&, const Floats& y) const {
    return y;
  }

  TORCHLASS_DEVICE void load_for_backward(const auto&, const Place&) {}
  // The gradient of the norm's own result, which `result()` computes again.
  TORCHLASS_DEVICE Floats gradient(const auto&, const Place&, const Floats& dy, auto) const {
    return dy;
  }
  TORCHLASS_DEVICE void take_input_gradient(const auto&, const Place&, const Floats&) const {}
};

// With a weight and a bias for each sample.
template <class Element>
struct PerSample : Alone<Element> {
  static constexpr bool kHasSamples = true;
};

template <class Element>
class OfSum : public PerSample<Element> {
 public:
  using Params = Summand;
  static constexpr int kPacks = 1;

  TORCHLASS_DEVICE void load(const Summand& summand, const Place& place) {
    branch_.load(summand.branch, place.in(summand.branch), place.is_inside);
  }
  TORCHLASS_DEVICE Floats input(const Summand& summand, Floats stream) const {
    const Floats branch = branch_.widen(summand.branch);
    TORCHLASS_UNROLL
    for (int i = 0; i < kPackWidth; ++i) stream[i] = fmaf(branch[i], summand.factor, stream[i]);
    return stream;
  }
  TORCHLASS_DEVICE Floats output(const Summand& summand, const Place& place, const Floats& x,
                                 const Floats& y) const {
    if (summand.sum) Pack<Element>::write(summand.sum, place.in(summand.sum), x);
    return y;
  }

  TORCHLASS_DEVICE void load_for_backward(const Summand& summand, const Place& place) {
    mask_.load(summand, place);
  }
  TORCHLASS_DEVICE void take_input_gradient(const Summand& summand, const Place& place,
                                            const Floats& dx) const {
    if (!summand.of_branch) return;
    Pack<Element>::write(summand.of_branch, place.in(summand.of_branch), mask_.apply(summand, dx));
  }

 private:
  Pack<Element> branch_;
  MaskPack mask_;
};

template <class Element>
class Gated : public PerSample<Element> {
 public:
  using Params = NormGate;
  static constexpr int kPacks = 1;

  TORCHLASS_DEVICE void load(const NormGate& gate, const Place& place) {
    values_.load(gate.values, place.in(gate.values), place.is_inside);
  }
  TORCHLASS_DEVICE Floats output(const NormGate& gate, const Place&, const Floats&,
                                 Floats y) const {
    const Floats z = values_.widen(gate.values);
    epilogue::with_activation(gate.activation, [&](auto activation) {
      TORCHLASS_UNROLL
      for (int i = 0; i < kPackWidth; ++i) y[i] *= activation(z[i]).value;
    });
    return y;
  }

  TORCHLASS_DEVICE void load_for_backward(const NormGate& gate, const Place& place) {
    load(gate, place);
  }
  TORCHLASS_DEVICE Floats gradient(const NormGate& gate, const Place& place, Floats dy,
                                   auto result) const {
    const Floats y = result();
    Floats z = values_.widen(gate.values);
    epilogue::with_activation(gate.activation, [&](auto activation) {
      TORCHLASS_UNROLL
      for (int i = 0; i < kPackWidth; ++i) {
        const epilogue::Activated activated = activation(z[i], dy[i] * y[i]);
        dy[i] *= activated.value, z[i] = activated.gradient;
      }
    });
    if (gate.of_values && place.is_inside)
      Pack<Element>::write(gate.of_values, place.in(gate.of_values), z);
    return dy;
  }

 private:
  Pack<Element> values_;
};

}  // namespace torchlass::pass
