#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "operators.h"

namespace torchlass::binding {
namespace {

// Casts every tensor argument to the autocast dtype, through torch's cache of weight casts.
template <c10::DeviceType kDevice, const auto& kOperator>
struct Autocast;

template <c10::DeviceType kDevice, class Result, class... Args, Result (*kKernel)(Args...),
          const Operator<kKernel>& kOperator>
struct Autocast<kDevice, kOperator> {
  static Result call(Args... args) {
    const c10::impl::ExcludeDispatchKeyGuard only_once(
        at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
    return kOperator(
        at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDevice), args, kDevice)...);
  }
};

template <c10::DeviceType kDevice>
void register_autocast(torch::Library& library) {
  library.impl("linear", &Autocast<kDevice, ops::linear>::call);
  library.impl("matmul", &Autocast<kDevice, ops::matmul>::call);
  library.impl("addmm", &Autocast<kDevice, ops::addmm>::call);
}

}  // namespace

TORCH_LIBRARY_IMPL(torchlass, AutocastCUDA, library) { register_autocast<c10::kCUDA>(library); }
TORCH_LIBRARY_IMPL(torchlass, AutocastCPU, library) { register_autocast<c10::kCPU>(library); }

}  // namespace torchlass::binding
