#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <ranges>

#include "operators.h"

namespace torchlass::binding {
namespace {

// torch caches only the casts of leaves, and a Conv1D's weight comes as its transpose.
bool is_transposed_leaf(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_view() || tensor.dim() != 2 ||
      tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides())
    return false;
  const at::Tensor base(tensor._base());
  return base.is_leaf() && base.dim() == 2 && base.dtype() == tensor.dtype() &&
         !base.unsafeGetTensorImpl()->has_symbolic_sizes_strides() && base.is_alias_of(tensor) &&
         base.storage_offset() == tensor.storage_offset() &&
         std::ranges::equal(base.sizes(), tensor.sizes() | std::views::reverse) &&
         std::ranges::equal(base.strides(), tensor.strides() | std::views::reverse);
}

// Outside autograd. torch's own ops may get the cached copy later, and need its place in the graph.
at::Tensor cached_copy(const at::Tensor& weight, at::ScalarType dtype, c10::DeviceType device) {
  const at::AutoGradMode recorded(!c10::InferenceMode::is_enabled());
  if (!is_transposed_leaf(weight)) return at::autocast::cached_cast(dtype, weight, device).detach();
  return at::autocast::cached_cast(dtype, at::Tensor(weight._base()), device).detach().t();
}

// Casts an operator's tensor arguments to the autocast dtype, through torch's cache of weight
// casts. The residual, at position `kResidual`, keeps its dtype, as it does in an eager addition.
template <c10::DeviceType kDevice, const auto& kOperator, int kResidual = -1>
struct Autocast;

template <c10::DeviceType kDevice, class Result, class... Args, Result (*kKernel)(Args...),
          const Operator<kKernel>& kOperator, int kResidual>
struct Autocast<kDevice, kOperator, kResidual> {
  template <int kPosition, class Arg>
  static auto cast(const Arg& arg) {
    if constexpr (kPosition == kResidual) {
      return arg;
    } else {
      const at::ScalarType dtype = at::autocast::get_autocast_dtype(kDevice);
      if constexpr (std::is_same_v<Arg, at::Tensor>) {
        if (!at::GradMode::is_enabled() && is_transposed_leaf(arg))
          return cached_copy(arg, dtype, kDevice);
      }
      return at::autocast::cached_cast(dtype, arg, kDevice);
    }
  }

  static Result call(Args... args) {
    const c10::impl::ExcludeDispatchKeyGuard only_once(
        at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
    return [&]<int... kPositions>(std::integer_sequence<int, kPositions...>) {
      return kOperator(cast<kPositions>(args)...);
    }(std::make_integer_sequence<int, sizeof...(Args)>());
  }
};

template <c10::DeviceType kDevice>
void register_autocast(torch::Library& library) {
  library.impl("linear", &Autocast<kDevice, ops::linear>::call);
  library.impl("matmul", &Autocast<kDevice, ops::matmul>::call);
  library.impl("addmm", &Autocast<kDevice, ops::addmm>::call);
  library.impl("activated_linear", &Autocast<kDevice, ops::activated_linear, 3>::call);
}

}  // namespace

at::Tensor weight_copy(const at::Tensor& weight, at::ScalarType dtype) {
  const c10::DeviceType device = weight.device().type();
  if (!at::autocast::is_autocast_enabled(device) ||
      at::autocast::get_autocast_dtype(device) != dtype)
    return weight.detach().to(dtype);
  return cached_copy(weight, dtype, device).to(dtype);
}

TORCH_LIBRARY_IMPL(torchlass, AutocastCUDA, library) { register_autocast<c10::kCUDA>(library); }
TORCH_LIBRARY_IMPL(torchlass, AutocastCPU, library) { register_autocast<c10::kCPU>(library); }

}  // namespace torchlass::binding
