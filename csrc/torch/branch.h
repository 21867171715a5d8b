// Python's `Branch` as a C++ node, for plain weights with no adapter. Python's own node takes all
// other weights, but costs more host time than the launches do.
//
//     residual + last(activation(first(norm(input))))
#pragma once

#include <functional>

#include "dense.h"

namespace torchlass::binding {

// Epsilon, the offset of the weight, and whether it takes the mean away.
using NormSettings = std::tuple<double, double, bool>;

// The norm, the activation, the dtype, the config, and whether it forks. See Python's `Parts`.
using BranchParts =
    std::tuple<std::optional<NormSettings>, std::string, at::ScalarType, std::string, bool>;

// Returns the outputs, and then an alias of the input if it forks. It does nothing and returns
// nothing where frozen tensors would let Python's node save less. See dense.h for `may_join`.
std::vector<at::Tensor> branch(const at::Tensor& input, const OptionalTensor& residual,
                               const OptionalTensor& norm_weight, const OptionalTensor& norm_bias,
                               const dense::Tensors& weights, const dense::Biases& biases,
                               const BranchParts& parts, bool may_join);

// For a backward that is differentiated again, or runs under a vmap. The tensors are the first four
// of `branch`, and then each weight and its bias.
using ComposedGradients = std::function<std::vector<OptionalTensor>(
    const std::vector<at::Tensor>& tensors, const std::vector<bool>& wanted,
    const std::vector<at::Tensor>& grads, std::optional<NormSettings> norm,
    std::string_view activation, at::ScalarType dtype)>;
void set_composed_gradients(ComposedGradients function);

}  // namespace torchlass::binding
