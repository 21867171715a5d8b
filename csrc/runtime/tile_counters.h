#pragma once

#include "runtime.h"

namespace torchlass::runtime {

// A zeroed counter that only this stream, or this stream's part of the graph being captured, uses.
// Null once all are taken; the kernel then strides through its tiles instead.
unsigned* tile_counter(Stream stream);

}  // namespace torchlass::runtime
