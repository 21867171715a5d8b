// The portable kernel's Epilogue policy. Its block has one tile, so it takes over the ring's
// memory.
#pragma once

#include "torchlass/epilogue/direct.h"
#include "torchlass/epilogue/staged.h"

namespace torchlass::epilogue {

// Config gives Op, FloatOp (for `float_output`, or void), Warps and kSubtileCols. A tile whose
// warps partition K is too small to gain from staging, so it goes direct, as FloatOp does.
template <class Config, class Map, class Window = WholeOutput>
class OneTile {
  using Op = typename Config::Op;
  static constexpr int kWarps = Config::Warps::kM * Config::Warps::kN;
  static constexpr int kPartitionsK = Config::Warps::kK;
  static constexpr bool kHasFloatOp = !std::is_void_v<typename Config::FloatOp>;
  static_assert(Window::kRows == 0 || (kPartitionsK == 1 && !kHasFloatOp),
                "only the staged driver has windows");

  template <class AnyOp>
  using Direct = DirectEpilogueTensorOp<AnyOp, Map, false, kWarps, kPartitionsK>;
  using Staged = StagedEpilogue<
      StagedEpilogueTraits<Op, Map, Config::kSubtileCols, false, Transport::kIterators, Window>>;
  using Usual = std::conditional_t<(kPartitionsK > 1), Direct<Op>, Staged>;
  using Wide = Direct<std::conditional_t<kHasFloatOp, typename Config::FloatOp, Op>>;

 public:
  using Accumulators = typename Wide::Accumulators;
  static constexpr Coord kReductionSpan = Reducer<Op, Map, false>::kSpan;

  struct Params {
    typename Usual::Params usual;
    Array<typename Wide::Params, kHasFloatOp> wide;
    bool is_wide;

    Params() = default;
    Params(const Arguments& args, StagingSlots slots, int shared_bytes)
        : is_wide(kHasFloatOp && args.float_output) {
      require(Wide::kSharedBytes <= shared_bytes, "the partitions' sums do not fit in the ring");
      if (is_wide) {
        wide[0] = typename Wide::Params(args);
      } else {
        usual = typename Usual::Params(args, slots, shared_bytes / kWarps);
      }
    }
  };

  static TORCHLASS_DEVICE void run(Accumulators& d, const Params& params, char* shared, int warp,
                                   int batch, Coord origin) {
    if (kHasFloatOp && params.is_wide)
      return Wide(params.wide[0], shared, warp).run_alone(d, batch, origin);
    Usual(params.usual, shared, warp).run_alone(d, batch, origin);
  }
};

}  // namespace torchlass::epilogue
