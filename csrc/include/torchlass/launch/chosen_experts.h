// What a caller says of an expert layer for so few tokens that each choice has its own expert.
#pragma once

#include "torchlass/epilogue/activations.h"
#include "torchlass/launch/rows.h"

namespace torchlass::gemm {

// All tensors but the routing weights have one 16-bit type. Those may lie anywhere.
struct ChosenExperts {
  int tokens, top_k, experts, features, width;
  const int64_t* choices;
  pass::Rows input, routing_weights, first_weight, last_weight, first_bias, last_bias;
  // A row of `width` for each choice, and the layer's output.
  pass::Rows hidden, output;
  epilogue::Activation activation;

  // Negative for a choice of no expert.
  TORCHLASS_HOST_DEVICE int expert_of(int choice) const {
    return uint64_t(choices[choice]) < uint64_t(experts) ? int(choices[choice]) : -1;
  }

  TORCHLASS_HOST_DEVICE float routing_weight(int token, int nth) const {
    return routing_weights.element(routing_weights.offset(token, nth));
  }

  TORCHLASS_HOST_DEVICE void write_hidden(int choice, int col, float gate, float up) const {
    const int64_t bias = first_bias.offset(expert_of(choice)) + col;
    gate += first_bias.element(bias), up += first_bias.element(bias + width);
    epilogue::with_activation(activation, [&](auto function) {
      hidden.set_element(hidden.offset(choice) + col, function(gate).value * up);
    });
  }

  TORCHLASS_HOST_DEVICE void write_output(int token, int col, float sum) const {
    for (int nth = 0; nth < top_k && last_bias; ++nth) {
      if (const int expert = expert_of(token * top_k + nth); expert >= 0)
        sum += routing_weight(token, nth) * last_bias.element(last_bias.offset(expert) + col);
    }
    output.set_element(output.offset(token) + col, sum);
  }
};

}  // namespace torchlass::gemm
