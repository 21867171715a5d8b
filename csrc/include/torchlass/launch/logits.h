// What a caller says to the passes over stored logits.
#pragma once

#include "torchlass/core/tensor_ref.h"

namespace torchlass::pass {

// A logit is a stored value times `scale`, and then cap * tanh(z / cap) unless `cap` is zero.
struct Logits {
  // A contiguous row for each token, which may start anywhere.
  TensorView<const void> stored;
  const int64_t* targets;
  // Given only for label smoothing.
  const float* class_weights;
  float scale, cap;
};

// A token's gradient is `at_target` in its target's column, and `spread` * exp(z - `shift`) in
// the others. `smoothing` times the class's weight is taken from both, and the cap's slope follows.
struct TokenGradient {
  float shift, spread, at_target, smoothing;
};

struct LogitGradient {
  const TokenGradient* tokens;
  // Its rows are aligned, and padded to a multiple of eight. It may be the stored logits.
  TensorRef<void> result;
};

struct TargetProducts {
  TensorView<const void> input;
  TensorRef<const void> weight;
  const int64_t* targets;
  float* result;
};

}  // namespace torchlass::pass
