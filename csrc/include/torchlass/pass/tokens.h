// Cross-entropy's arithmetic on one value for each token. A thread has one token.
#pragma once

#include <cfloat>
#include <cmath>

#include "torchlass/arch/thread.h"
#include "torchlass/core/numeric.h"
#include "torchlass/launch/tokens.h"

namespace torchlass::pass {

inline constexpr int kTokenThreads = 128;

// A probability is exp(logit - top) / divisor.
struct Softmax {
  float top, divisor;
  // The log of the other classes' probability over the target's.
  float odds_against;

  TORCHLASS_HOST_DEVICE Softmax(const Tokens& tokens, int i) {
    const float at_target = tokens.at_target[i], shift = tokens.shift[i], others = tokens.others[i];
    top = fmaxf(shift, at_target);
    divisor = others * expf(shift - top) + expf(at_target - top);
    odds_against = shift - at_target + logf(others);
  }
};

TORCHLASS_HOST_DEVICE void run_token(const TokenLosses& pass, int i, int) {
  const Tokens& tokens = pass.tokens;
  float loss = 0;
  if (tokens.is_counted[i]) {
    const Softmax softmax(tokens, i);
    const float odds = softmax.odds_against;
    loss = tokens.target_weights[i] * (fmaxf(odds, 0) + log1pf(expf(-fabsf(odds))));
    if (tokens.smoothing_total) {
      const float centre = fmaxf(tokens.at_target[i], -FLT_MAX);
      const float log_sum = softmax.top - centre + logf(softmax.divisor);
      loss += *tokens.smoothing_total * log_sum - tokens.weighted[i];
    }
  }
  pass.losses[i] = loss;
}

TORCHLASS_HOST_DEVICE void run_token(const TokenGradients& pass, int i, int) {
  const Tokens& tokens = pass.tokens;
  const Softmax softmax(tokens, i);
  const float grad = tokens.is_counted[i] ? pass.grad[i] * tokens.scale : 0;
  const float total = tokens.smoothing_total ? *tokens.smoothing_total : 0;
  const float spread = tokens.target_weights[i] + total;
  const float at_target = total - spread / (1 + expf(-softmax.odds_against));
  pass.results[i] = {softmax.top, grad * spread / softmax.divisor, grad * at_target, grad};
}

TORCHLASS_HOST_DEVICE void run_token(const TokenFactors& pass, int i, int) {
  const Tokens& tokens = pass.tokens;
  float lone = 0, factor = 0;
  if (tokens.is_counted[i]) {
    const int target = pass.targets[i];
    const float capped = tokens.cap > 0 ? tokens.at_target[i] / tokens.cap : 0;
    const float exact = -tokens.others[i] * (1 - capped * capped);
    const bool is_lone = pass.class_counts[target] == 1;
    const bfloat16 rounded = Numeric<bfloat16>::round(is_lone ? 0 : exact);
    *pass.stored.as<bfloat16>().pointer(0, {i, target}) = rounded;
    lone = is_lone ? exact : 0;
    factor = tokens.target_weights[i] * tokens.scale / Softmax(tokens, i).divisor;
    // The target has the row's largest entry, so the factor makes up for that one's rounding.
    if (to_float(rounded) < -1e-30f) factor *= exact / to_float(rounded);
  }
  pass.lone[i] = lone, pass.factors[i] = factor;
}

TORCHLASS_HOST_DEVICE void run_token(const TokenShifts& pass, int i, int tokens) {
  const int wanted = pass.count ? *pass.count : tokens;
  if (i < wanted && pass.largest[i] - pass.shifts[i] > pass.headroom)
    pass.shifts[i] = pass.largest[i], *pass.again = wanted;
}

template <class Pass>
struct OverTokens {
  Pass pass;
  int tokens;
};

template <class Pass>
__global__ void run_tokens(const __grid_constant__ OverTokens<Pass> work) {
  arch::wait_for_previous_kernel();
  arch::admit_next_kernel();
  const int i = blockIdx.x * kTokenThreads + threadIdx.x;
  if (i < work.tokens) run_token(work.pass, i, work.tokens);
}

}  // namespace torchlass::pass
