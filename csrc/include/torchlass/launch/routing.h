// What a caller says to the passes around an expert layer's GEMMs.
#pragma once

#include "torchlass/epilogue/activations.h"
#include "torchlass/launch/rows.h"

namespace torchlass::pass {

// Sorts the tokens' choices by expert, in a stable order. A slot is a place in that order. Choices
// of no expert that exists come last, and belong to no group.
struct Sorting {
  int tokens, top_k, experts;
  const int64_t* choices;
  // For each expert.
  int* group_ends;
  // For each choice. It is negative for one of no expert.
  int* slots;
  // For each slot: its choice, and that choice's token.
  int64_t *order, *sources;
};

// Each token's sum over its slots' rows, in the order of its choices. Spreading goes the other way,
// and copies 16-bit rows of `output` to their slots.
struct Combination {
  int tokens, top_k, width;
  // If they are left out, each token has one row, which is its own.
  const int* slots;
  // Weights that are left out are one. They may lie anywhere.
  Rows rows, weights, output;
  // Further terms of the sum, such as a shared expert's output and the residual.
  Array<Rows, 2> addends;
};

// hidden = activation(min(gate, limit)) * (clamp(up, -limit, limit) + offset). The tensors are
// contiguous and start on 16 bytes, but `width` may be anything.
struct Gating {
  int rows, width;
  epilogue::Activation activation;
  float limit, offset;
  // Whether a row of `pre` has gate and up in turn, or else each as one half.
  bool interleaved;
  Rows pre, hidden;
  // Only backward has these. `hidden` then comes in holding its gradient, not yet multiplied by the
  // row's routing weight. It is overwritten with forward's `hidden` times that weight.
  const float* weights;
  Rows pre_gradient;
  float* weight_gradients;
};

// Zeroes the rows that come after the last group. The matrix is contiguous and starts on 16 bytes.
// A row has `row_halves` units of 16 bits, which may be any number.
struct Tail {
  int rows, groups;
  int64_t row_halves;
  const int* group_ends;
  uint16_t* data;
};

}  // namespace torchlass::pass
