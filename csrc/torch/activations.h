// The activations by name, and in torch's differentiable ops for the paths that are not fused.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "torchlass/epilogue/activations.h"

namespace torchlass::binding {

epilogue::Activation parse_activation(std::string_view name);

at::Tensor activate(std::string_view name, const at::Tensor& x);

at::Tensor activation_backward(std::string_view name, const at::Tensor& grad, const at::Tensor& x);

}  // namespace torchlass::binding
