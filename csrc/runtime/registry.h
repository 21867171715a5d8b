#pragma once

#include <span>

#include "torchlass/gemm/arguments.h"

namespace torchlass::runtime {

// Each source file generated from the menu defines one of these, which lists its kernels at load.
struct Registration {
  explicit Registration(std::span<const gemm::Kernel> kernels);
};

}  // namespace torchlass::runtime
