#pragma once

#include "torchlass/epilogue/direct.h"

namespace torchlass::epilogue {

// Lets one kernel write 16-bit or float32 outputs, with a driver for each.
template <class Narrow, class Wide>
class ByOutputType {
 public:
  struct Params {
    typename Narrow::Params narrow;
    typename Wide::Params wide;
    bool float_output;

    explicit Params(const Arguments& args) : float_output(args.float_output) {
      if (float_output) {
        wide = typename Wide::Params(args);
      } else {
        narrow = typename Narrow::Params(args);
      }
    }
  };

  template <class... ForNarrow>
  TORCHLASS_DEVICE ByOutputType(const Params& params, char* shared, int warp, ForNarrow... more)
      : params_(params),
        narrow_(params.narrow, shared, warp, more...),
        wide_(params.wide, shared, warp) {}

  TORCHLASS_DEVICE void operator()(typename Narrow::Accumulators& d, int batch, Coord origin) {
    if (params_.float_output) {
      wide_(d, batch, origin);
    } else {
      narrow_(d, batch, origin);
    }
  }

  // With a float32 output its Params are empty, so it has nothing to prefetch, defer or finish.
  TORCHLASS_DEVICE Narrow& narrow() { return narrow_; }

 private:
  const Params& params_;
  Narrow narrow_;
  Wide wide_;
};

}  // namespace torchlass::epilogue
