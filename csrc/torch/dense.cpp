#include "dense.h"

#include <ATen/ops/cat.h>

#include "gradients.h"

namespace torchlass::binding::dense {
namespace {

at::Tensor one_product(const Tensors& operands, const OptionalTensor& bias,
                       const OptionalTensor& addend, bool as_float, std::string_view config) {
  return PlainGemm{.a = operands.at(0),
                   .b = operands.at(1),
                   .bias = bias,
                   .source = addend,
                   .float_output = as_float,
                   .config = config,
                   .config_required = false}
      .run();
}

// Whether `weight_gradients` can take these layers. It sums no bias's gradient on its way, and
// writes one dtype and one layout.
bool can_join(const std::vector<LayerBackward>& layers) {
  return std::ranges::all_of(layers, [&](const LayerBackward& layer) {
    return layer.of_weight && layer.of_weight == layers[0].of_weight && !layer.of_bias &&
           !layer.weight_is_transposed;
  });
}

std::pair<at::Tensor, at::Tensor> gradients_of(const LayerBackward& layer,
                                               const at::Tensor& input) {
  if (!is_given(layer.grad)) return {};
  const at::ScalarType dtype = layer.grad->scalar_type();
  // A bias's sum uses all the bits of a float32 gradient.
  const bool sums_apart = layer.of_bias && layer.unrounded->scalar_type() != dtype;
  const LinearBackward::Wanted for_bias{layer.of_bias.has_value(), layer.of_bias == at::kFloat};
  auto found =
      LinearBackward{.grad = *layer.grad,
                     .x = input,
                     .dtype = dtype,
                     .for_weight = {layer.of_weight.has_value(), layer.of_weight == at::kFloat},
                     .for_bias = sums_apart ? LinearBackward::Wanted{} : for_bias,
                     .weight_is_transposed = layer.weight_is_transposed,
                     .total = or_undefined(layer.total)}
          .run();
  if (sums_apart)
    found.bias =
        LinearBackward{.grad = *layer.unrounded, .dtype = dtype, .for_bias = for_bias}.run().bias;
  return {found.weight, found.bias};
}

// A GEMM that sums a bias's gradient is up to three launches. With few rows it is quicker to copy
// the gradients of Q, K and V side by side, and take them as one layer's.
bool can_merge(const std::vector<LayerBackward>& layers) {
  constexpr int64_t kMostCopied = 1 << 23;
  int64_t elements = 0;
  for (const LayerBackward& layer : layers) {
    const bool is_alike = layer.of_weight && layer.of_weight == layers[0].of_weight &&
                          layer.of_bias && layer.of_bias == layers[0].of_bias;
    if (!is_alike || layer.weight_is_transposed || is_given(layer.total) ||
        layer.unrounded->scalar_type() != layer.grad->scalar_type()) {
      return false;
    }
    elements += layer.grad->sym_numel().maybe_as_int().value_or(kMostCopied + 1);
  }
  return elements <= kMostCopied;
}

Gradients merged_gradients(const std::vector<LayerBackward>& layers, const at::Tensor& input) {
  Tensors grads;
  for (const LayerBackward& layer : layers) grads.push_back(*layer.grad);
  LayerBackward whole = layers[0];
  whole.grad = whole.unrounded = at::cat(grads, -1);
  const auto [weight, bias] = gradients_of(whole, input);
  Gradients found;
  int64_t start = 0;
  for (const at::Tensor& grad : grads) {
    const int64_t end = start + grad.size(-1);
    found.emplace_back(weight.slice(0, start, end), bias.slice(0, start, end));
    start = end;
  }
  return found;
}

}  // namespace

at::Tensor sum_of_products(const Tensors& operands, const OptionalTensor& bias,
                           const OptionalTensor& addend, std::string_view config) {
  if (operands.size() == 2) return one_product(operands, bias, addend, promotes(addend), config);
  return FusedGemm{.family = promotes(addend) ? "float_linear" : "products",
                   .operands = operands,
                   .row_vectors = {bias},
                   .sources = {addend},
                   .config = config}
      .run()[0];
}

Tensors project(const Tensors& operands, const Biases& biases, const OptionalTensor& residual,
                std::string_view config) {
  if (biases.size() == 1) return {sum_of_products(operands, biases[0], residual, config)};
  return FusedGemm{
      .family = "linears", .operands = operands, .row_vectors = biases, .config = config}
      .run();
}

Tensors activate(const Tensors& operands, const Biases& biases, std::string_view activation,
                 bool keeps_pre, std::string_view config) {
  return FusedGemm{.family = biases.size() > 1 ? "gated" : "activation",
                   .operands = operands,
                   .row_vectors = biases,
                   .activation = activation,
                   .outputs = 1 + keeps_pre * std::ssize(biases),
                   .pad_rows = true,
                   .config = config}
      .run();
}

Tensors through_activation(const Tensors& operands, const Tensors& pre, std::string_view activation,
                           bool wants_hidden, std::string_view config) {
  return FusedGemm{.family = pre.size() > 1 ? "gated_gradient" : "activation_gradient",
                   .operands = operands,
                   .sources = {pre.begin(), pre.end()},
                   .activation = activation,
                   .outputs = std::ssize(pre) + wants_hidden,
                   .pad_rows = true,
                   .config = config}
      .run();
}

at::Tensor input_gradient(const Tensors& operands, bool is_adapted, at::ScalarType dtype,
                          const OptionalTensor& addend, std::string_view config) {
  const bool is_float = dtype == at::kFloat || promotes(addend);
  if (operands.size() == 2) {
    const bool widens = is_float && is_given(addend);
    return one_product(operands, {}, widens ? addend->to(at::kFloat) : addend, is_float, config);
  }
  if (operands[0].scalar_type() != at::kFloat && !is_float)
    return sum_of_products(operands, {}, addend, config);
  const FusedGemm products{.family = "products",
                           .operands = operands,
                           .float_output = is_float && operands.size() == 4 && !is_adapted,
                           .config = config};
  const at::Tensor total = products.run()[0];
  return is_given(addend) ? addend->add(total) : total;
}

Tensors weight_gradients(const Tensors& grads, const at::Tensor& input, bool as_float) {
  if (grads.size() == 1) {
    const at::ScalarType dtype = as_float ? at::kFloat : input.scalar_type();
    return {
        gradients_of({.grad = grads[0].to(input.scalar_type()), .of_weight = dtype}, input).first};
  }
  FusedGemm gemm{.family = "weight_gradients", .float_output = as_float};
  for (const at::Tensor& grad : grads) {
    gemm.operands.push_back(as_matrix(grad).t());
    if (gemm.operands.size() == 1) gemm.operands.push_back(as_matrix(input).t());
  }
  return gemm.run();
}

Gradients layer_gradients(const std::vector<LayerBackward>& layers, const OptionalTensor& input,
                          bool may_join) {
  const at::Tensor rows = is_given(input) ? as_matrix(*input) : at::Tensor();
  const bool are_several =
      layers.size() > 1 && std::ranges::all_of(layers, is_given, &LayerBackward::grad);
  if (are_several && layers.size() == 3 && can_merge(layers)) return merged_gradients(layers, rows);
  Gradients found;
  if (are_several && may_join && can_join(layers)) {
    Tensors grads;
    for (const LayerBackward& layer : layers) grads.push_back(*layer.grad);
    for (at::Tensor& weight : weight_gradients(grads, rows, layers[0].of_weight == at::kFloat))
      found.emplace_back(std::move(weight), at::Tensor());
  } else {
    for (const LayerBackward& layer : layers) found.push_back(gradients_of(layer, rows));
  }
  return found;
}

}  // namespace torchlass::binding::dense
