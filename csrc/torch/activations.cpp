#include "activations.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/threshold_backward.h>

#include <algorithm>
#include <array>

namespace torchlass::binding {
namespace {

using epilogue::Activation;

// In the enum's order.
constexpr std::array<std::string_view, 6> kNames{"relu",      "relu2",      "gelu",
                                                 "gelu_tanh", "quick_gelu", "silu"};
constexpr double kQuickGeluScale = 1.702;

// torch's own kernel for this has no derivative.
at::Tensor through_silu(const at::Tensor& grad, const at::Tensor& x) {
  if (!at::GradMode::is_enabled()) return at::silu_backward(grad, x);
  const at::Tensor wide = x.to(at::kFloat);
  return grad.mul(wide.sigmoid().mul(wide.mul(wide.neg().sigmoid()).add(1))).to(grad.scalar_type());
}

}  // namespace

Activation parse_activation(std::string_view name) {
  const auto found = std::ranges::find(kNames, name);
  TORCH_CHECK_VALUE(found != std::end(kNames), "torchlass: unknown activation '", name,
                    "'; the known ones are ", c10::Join(", ", kNames));
  return static_cast<Activation>(found - kNames.begin());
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
  switch (parse_activation(name)) {
    case Activation::kRelu:
      return at::threshold_backward(grad, x, 0);
    case Activation::kRelu2:
      return at::threshold_backward(grad.mul(x.mul(2)), x, 0);
    case Activation::kGelu:
      return at::gelu_backward(grad, x);
    case Activation::kGeluTanh:
      return at::gelu_backward(grad, x, "tanh");
    case Activation::kQuickGelu:
      return through_silu(grad, x.mul(kQuickGeluScale));
    default:
      return through_silu(grad, x);
  }
}

}  // namespace torchlass::binding
