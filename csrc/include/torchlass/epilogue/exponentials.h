// Cross-entropy's share of the output layer's GEMM: exp(logit - shift), with a shift for each row.
//
// The target's column counts as zero. The sum of the others then keeps its precision however sure
// the model is, and so do the loss and the target's gradient.
#pragma once

#include "torchlass/epilogue/functors.h"

namespace torchlass::epilogue {

// Subtract a shift before this, never after scaling by log2(e). The rounding of a huge shift's
// product would be enough to make the result zero or infinite.
TORCHLASS_HOST_DEVICE float exponential(float x) { return arch::exp2(kLog2E * x); }

// A logit, and the soft cap's slope there.
struct Logit {
  float value, slope;
};

struct ScaledLogit {
  float scale;

  TORCHLASS_HOST_DEVICE Logit operator()(float sum, float bias) const {
    return {fmaf(sum, scale, bias * scale), 1};
  }
};

// cap * tanh(z / cap), since tanh(y) is 1 - 2 / (1 + exp(2 * y)).
struct CappedLogit {
  float rate, cap;

  TORCHLASS_HOST_DEVICE Logit operator()(float sum, float bias) const {
    const float fall = arch::reciprocal(1 + arch::exp2(fmaf(sum, rate, bias * rate)));
    return {fmaf(fall, -2 * cap, cap), 4 * fmaf(-fall, fall, fall)};
  }
};

// The scalars are the logits' scale, and their cap or zero. It returns the exponential times the
// slope, which is the gradient but for a factor for each row, then the exponential and the logit,
// which at the target is -inf.
struct Exponentials {
  static constexpr bool kCheap = false;

#pragma nv_exec_check_disable
  static TORCHLASS_HOST_DEVICE void choose(const Scalars& scalars, auto body) {
    const float scale = scalars.user[0], cap = scalars.user[1];
    if (cap > 0) {
      body(CappedLogit{2 * kLog2E * scale * arch::reciprocal(cap), cap});
    } else {
      body(ScaledLogit{scale});
    }
  }

  static TORCHLASS_HOST_DEVICE auto apply(auto logit_of, const Place<4>& place, Fragment<4> sum,
                                          Fragment<4> bias, Fragment<4> shift,
                                          Fragment<4, int> target) {
    Array<Fragment<4>, 3> results;
    TORCHLASS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Logit logit = logit_of(sum[i], bias[i]);
      const float counted = place.at[i].col == target[i] ? -INFINITY : logit.value;
      const float power = exponential(counted - shift[i]);
      results[0][i] = power * logit.slope, results[1][i] = power, results[2][i] = counted;
    }
    return results;
  }
};

// For label smoothing: the exponential, the logit, and the shifted logit times its class's weight.
struct SmoothedExponentials : Exponentials {
  static TORCHLASS_HOST_DEVICE auto apply(auto logit_of, const Place<4>& place, Fragment<4> sum,
                                          Fragment<4> bias, Fragment<4> class_weight,
                                          Fragment<4> shift, Fragment<4, int> target) {
    const auto plain = Exponentials::apply(logit_of, place, sum, bias, shift, target);
    Array<Fragment<4>, 3> results{plain[1], plain[2]};
    TORCHLASS_UNROLL
    for (int i = 0; i < 4; ++i)
      results[2][i] = class_weight[i] * (logit_of(sum[i], bias[i]).value - shift[i]);
    return results;
  }
};

}  // namespace torchlass::epilogue
