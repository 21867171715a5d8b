// A caller's context, such as a green one, must stay current, and cudaSetDevice would evict it.
#pragma once

#include "runtime.h"
#include "torchlass/core/driver.h"

namespace torchlass::runtime {

inline CUcontext current_context() {
  static const auto get = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  get(&context);
  return context;
}

// A thread that has not used CUDA yet, such as autograd's, has no context for driver calls.
inline void bind_context(int device) {
  if (!current_context()) check_cuda(cudaSetDevice(device), "selecting the device");
}

inline int device_attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device), "inspecting the device");
  return value;
}

inline bool has_dependent_launch(Stream stream) { return card_of(stream.device).major >= 9; }

// Makes the device's primary context current for a while. Answers that are cached must describe all
// of the device, and a caller's green context has only some of its SMs.
class WholeDevice {
 public:
  explicit WholeDevice(int device) { check_cuda(cudaSetDevice(device), "selecting the device"); }
  ~WholeDevice() {
    if (callers_) set_(callers_);
  }

 private:
  PFN_cuCtxSetCurrent_v4000 set_ = driver_function<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
  CUcontext callers_ = current_context();
};

}  // namespace torchlass::runtime
