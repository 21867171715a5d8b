// The GEMMs of layers that share an input, outside autograd. Both the node of branch.h and Python's
// `Dense` run these. Operands are listed as gemm_fused takes them, so an adapter is a few more.
#pragma once

#include "operators.h"

namespace torchlass::binding::dense {

using Tensors = std::vector<at::Tensor>;
using Biases = std::vector<OptionalTensor>;

// The operands are a and b, and then each further b and a. A float32 addend is not rounded.
at::Tensor sum_of_products(const Tensors& operands, const OptionalTensor& bias,
                           const OptionalTensor& addend, std::string_view config);

// An output for each bias. Only a lone layer takes a residual.
Tensors project(const Tensors& operands, const Biases& biases, const OptionalTensor& residual,
                std::string_view config);

// `activation(gate) * up` or `activation(up)`, and then the layers' own outputs if they are kept.
Tensors activate(const Tensors& operands, const Biases& biases, std::string_view activation,
                 bool keeps_pre, std::string_view config);

// The gradients of `pre`, given the products that add up to the hidden layer's. That layer was not
// kept, so this GEMM writes it again after them, if it is wanted.
Tensors through_activation(const Tensors& operands, const Tensors& pre, std::string_view activation,
                           bool wants_hidden, std::string_view config);

// The sum of the products and the addend. The last product is the adapters', if it `is_adapted`.
at::Tensor input_gradient(const Tensors& operands, bool is_adapted, at::ScalarType dtype,
                          const OptionalTensor& addend, std::string_view config);

// The gradients of the weights, in one launch.
Tensors weight_gradients(const Tensors& grads, const at::Tensor& input, bool as_float);

struct LayerBackward {
  // The output's gradient in the GEMMs' dtype, and as it came. An unused output has none.
  OptionalTensor grad, unrounded;
  // A gradient is wanted if it has a dtype.
  OptionalDType of_weight, of_bias;
  bool weight_is_transposed = false;
  // See accumulation.h.
  OptionalTensor total;
};

// Of each layer's weight and bias.
using Gradients = std::vector<std::pair<at::Tensor, at::Tensor>>;

// `may_join` says that the weights' sizes suit `weight_gradients`.
Gradients layer_gradients(const std::vector<LayerBackward>& layers, const OptionalTensor& input,
                          bool may_join);

}  // namespace torchlass::binding::dense
