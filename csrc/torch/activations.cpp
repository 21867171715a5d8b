#include "activations.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/threshold_backward.h>

#include <algorithm>

#include "primitives.h"

namespace torchlass::binding {
namespace {

using epilogue::Activation, epilogue::kActivationNames;

constexpr double kQuickGeluScale = 1.702;

// Beyond this every smooth activation's slope is 0 or 1, and torch's formulas may overflow.
constexpr double kSaturated = 100;

// torch's own kernel for this has no derivative.
at::Tensor silu_slope(const at::Tensor& x) {
  return x.sigmoid().mul(x.mul(x.neg().sigmoid()).add(1));
}

at::Tensor backward_in_float(Activation activation, const at::Tensor& grad, const at::Tensor& x) {
  const auto bounded = [&] { return x.clamp(-kSaturated, kSaturated); };
  switch (activation) {
    case Activation::kRelu:
      return at::threshold_backward(grad, x, 0);
    case Activation::kRelu2:
      return at::threshold_backward(grad.mul(x).mul(2), x, 0);
    case Activation::kGelu:
      return at::gelu_backward(grad, bounded());
    case Activation::kGeluTanh:
      return at::gelu_backward(grad, bounded(), "tanh");
    case Activation::kQuickGelu:
      return grad.mul(silu_slope(bounded().mul(kQuickGeluScale)));
    default:
      return grad.mul(silu_slope(bounded()));
  }
}

}  // namespace

Activation parse_activation(std::string_view name) {
  const auto found = std::ranges::find(kActivationNames, name);
  TORCH_CHECK_VALUE(found != std::end(kActivationNames), "torchlass: unknown activation '", name,
                    "'; the known ones are ", c10::Join(", ", c10::ArrayRef(kActivationNames)));
  return static_cast<Activation>(found - kActivationNames);
}

at::Tensor activate(std::string_view name, const at::Tensor& x) {
  switch (parse_activation(name)) {
    case Activation::kRelu:
      return x.relu();
    case Activation::kRelu2:
      return x.relu().square();
    case Activation::kGelu:
      return at::gelu(x);
    case Activation::kGeluTanh:
      return at::gelu(x, "tanh");
    case Activation::kQuickGelu:
      return x.mul(x.mul(kQuickGeluScale).sigmoid());
    default:
      return at::silu(x);
  }
}

at::Tensor activation_backward(std::string_view name, const at::Tensor& grad, const at::Tensor& x) {
  if (!at::GradMode::is_enabled()) return ops::activation_gradient(grad, x, name);
  return backward_in_float(parse_activation(name), grad.to(at::kFloat), x.to(at::kFloat))
      .to(grad.scalar_type());
}

}  // namespace torchlass::binding
