#pragma once

#include "torchlass/core/shape.h"

namespace torchlass::epilogue {

// A warp's tile of one of the launch's outputs. `origin` is in the accumulators' orientation.
struct Target {
  int segment, batch;
  Coord origin;
};

}  // namespace torchlass::epilogue
