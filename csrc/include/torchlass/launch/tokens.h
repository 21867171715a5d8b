// What a caller says to the passes that do cross-entropy's arithmetic on one value for each token.
#pragma once

#include <variant>

#include "torchlass/launch/logits.h"

namespace torchlass::pass {

struct Strided {
  const float* data;
  int64_t stride;

  TORCHLASS_HOST_DEVICE float operator[](int i) const { return data ? data[i * stride] : 0; }
};

// Python's Statistics and Objective say what these are.
struct Tokens {
  Strided at_target, shift, others, weighted, target_weights;
  const bool* is_counted;
  // The sum of the classes' smoothing weights, if labels are smoothed.
  const float* smoothing_total;
  float scale, cap;
};

struct TokenLosses {
  Tokens tokens;
  float* losses;
};

struct TokenGradients {
  Tokens tokens;
  // Of each token's loss.
  Strided grad;
  TokenGradient* results;
};

// Makes bfloat16 exponentials the logits' gradient, but for a factor for each row. See Python's
// Factored.
struct TokenFactors {
  Tokens tokens;
  const int64_t* targets;
  // How many tokens that count have each class as their target.
  const int* class_counts;
  TensorRef<void> stored;
  float *lone, *factors;
};

// Raises each shift that lies more than `headroom` under its token's largest logit to that logit.
// If it raises any, it sets `again` to the number of tokens, or to `*count` if that is given.
struct TokenShifts {
  const float* largest;
  float* shifts;
  float headroom;
  const int* count;
  int* again;
};

using TokenPass = std::variant<TokenLosses, TokenGradients, TokenFactors, TokenShifts>;

}  // namespace torchlass::pass
