// What a caller says to decoding's attention.
#pragma once

#include "torchlass/core/shape.h"
#include "torchlass/launch/rows.h"

namespace torchlass::pass {

// Each row of the batch has one new token. Its key and value are appended to the cache, and its
// queries attend to that. Several heads of queries may share one of keys.
struct CachedAttention {
  // The inputs are the queries and the key. Without angles they are taken as they are.
  Rotation rotation;
  // As [batch, head, column].
  Rows value, output;
  // As [batch, head, slot, column]. Slot 0 holds `first_position`.
  Rows keys, values;
  int capacity, first_position;
  // The new token's position, padding included.
  const int* position;
  // `mask` is false at each row's padding, and `starts` has each row's first position that is not.
  const bool* mask;
  int64_t mask_stride;
  const int* starts;
  // How many positions a token sees, its own included. Zero means no limit, as it does for the cap.
  int window;
  float scale, softcap;
  // One for each row and head of queries. They are zero before and after a launch.
  unsigned* counters;

  // The earlier slots that a row's new token may see. `end` is the slot that it is written to.
  struct Past {
    int begin, end;
  };

  // Whatever the device's counts are, these stay inside the cache.
  TORCHLASS_HOST_DEVICE Past past(int position, int start) const {
    const int end = smaller(larger(position, first_position) - first_position, capacity - 1);
    const int begin = larger(start, first_position) - first_position;
    return {smaller(window ? larger(begin, end - window + 1) : begin, end), end};
  }

  TORCHLASS_HOST_DEVICE const bool* mask_of(int row) const {
    return mask + row * mask_stride + first_position;
  }

  TORCHLASS_HOST_DEVICE int group() const {
    return rotation.heads[0].count / rotation.heads[1].count;
  }
};

}  // namespace torchlass::pass
