#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "torchlass/core/status.h"

namespace torchlass {

// Found through the runtime, so that the library loads on a machine with no driver.
template <class Function>
Function driver_function(const char* name) {
  void* entry = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &entry, 12000, cudaEnableDefault), name);
  require(entry != nullptr, "the driver is older than CUDA 12");
  return reinterpret_cast<Function>(entry);
}

}  // namespace torchlass
