#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace torchlass {

[[noreturn, gnu::noinline, gnu::cold]] inline void refuse(const char* rule) {
  throw std::invalid_argument(std::string("torchlass: ") + rule);
}

inline void require(bool condition, const char* rule) {
  if (!condition) refuse(rule);
}

[[gnu::noinline]] inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise the next, unrelated launch would report it again.
  throw std::runtime_error(std::string("torchlass: ") + action +
                           " failed: " + cudaGetErrorString(status));
}

}  // namespace torchlass
