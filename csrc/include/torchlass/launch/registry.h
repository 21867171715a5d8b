#pragma once

#include <span>

#include "torchlass/launch/arguments.h"

namespace torchlass::gemm {

// Each source file generated from the menu, or from a user's Epilogue, defines one of these. It
// lists the file's kernels with torchlass's kernel library when it is loaded.
struct __attribute__((visibility("default"))) Registration {
  explicit Registration(std::span<const Kernel> kernels);
};

}  // namespace torchlass::gemm
