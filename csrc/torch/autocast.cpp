#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "operators.h"

namespace torchlass::binding {
namespace {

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
      return at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDevice), arg, kDevice);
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
  library.impl("mlp", &Autocast<kDevice, ops::mlp, 7>::call);
}

}  // namespace

at::Tensor weight_copy(const at::Tensor& weight, at::ScalarType dtype) {
  const c10::DeviceType device = weight.device().type();
  if (!at::autocast::is_autocast_enabled(device) ||
      at::autocast::get_autocast_dtype(device) != dtype)
    return weight.detach().to(dtype);
  // torch's own ops may get the cached copy later, and they need its place in the graph.
  const at::AutoGradMode recorded(!c10::InferenceMode::is_enabled());
  return at::autocast::cached_cast(dtype, weight, device).detach().to(dtype);
}

TORCH_LIBRARY_IMPL(torchlass, AutocastCUDA, library) { register_autocast<c10::kCUDA>(library); }
TORCH_LIBRARY_IMPL(torchlass, AutocastCPU, library) { register_autocast<c10::kCPU>(library); }

}  // namespace torchlass::binding
