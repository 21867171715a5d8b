#pragma once

#include "torchlass/mainloop/from_shared.h"
#include "torchlass/tile/float8_loader.h"

namespace torchlass::mainloop {

// For FP8, whose sums keep only about 14 bits in the tensor cores. Every `kSteps` steps start them
// afresh, and then add them to fp32 ones.
template <class Config, class By, int kSteps>
struct Promoting : FromShared<Config, By> {
  using T = FromShared<Config, By>;
  static_assert(!T::kPingPong);

  static TORCHLASS_DEVICE void multiply(typename T::Accumulators& d,
                                        const typename T::Params& params, typename T::Ring ring,
                                        Cursor& cursor, int steps, int warp,
                                        Consumer auto& consumer) {
    consumer.prepare_epilogue();
    Stretch stretch{consumer.rank_to_release()};
    typename T::Accumulators part;
    d = {};
    TORCHLASS_NO_UNROLL
    do {
      ring.wait_full(cursor);
      T::multiply(part, params, ring, cursor, smaller(steps, kSteps), warp, stretch);
      TORCHLASS_UNROLL
      for (int i = 0; i < d.kSize; ++i) d[i] += part[i];
    } while ((steps -= kSteps) > 0);
  }

 private:
  // The consumer, as a stretch of steps sees it.
  struct Stretch {
    int release_to;
    TORCHLASS_DEVICE int rank_to_release() const { return release_to; }
    TORCHLASS_DEVICE void prepare_epilogue() const {}
    TORCHLASS_DEVICE void after_step(int) const {}
    TORCHLASS_DEVICE void after_last_step() const {}
  };
};

}  // namespace torchlass::mainloop
