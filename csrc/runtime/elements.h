#pragma once

#include "runtime.h"
#include "torchlass/core/numeric.h"

namespace torchlass::runtime {

// Calls `body` with a value of the tensors' element type.
template <class Body>
void with_element(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat16:
      return body(float16{});
    case DType::kBFloat16:
      return body(bfloat16{});
    case DType::kFloat32:
    case DType::kTFloat32:
      return body(float32{});
  }
  require(false, "no kernel has this dtype");
}

}  // namespace torchlass::runtime
