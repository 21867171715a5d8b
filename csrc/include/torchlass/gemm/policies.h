// What the Hopper kernel asks of its three policies.
#pragma once

#include <concepts>

#include "torchlass/mainloop/consumer.h"
#include "torchlass/scheduler/dense.h"

namespace torchlass::gemm {

// Which tiles are loaded, and how a consumer multiplies them. `mainloop::Tiling` has all of this
// but kTakesTurns and `multiply(d, params, ring, cursor, steps, warp, consumer)`. That sums `steps`
// stages into `d`, releases each, and leaves the cursor after the last. It is given a
// `mainloop::Consumer`.
template <class M>
concept MainloopPolicy = requires(const Arguments& args, const Schedule& schedule, Coord cluster) {
  { typename M::Params(args, schedule, cluster) };
  // The producer fills a stage with one tile from each.
  typename M::LoaderA::Stream;
  typename M::LoaderB::Stream;
  typename M::Ring;
  // One warp's sums, and where each lies in its tile.
  typename M::Accumulators;
  typename M::OutputMap;
  requires M::kConsumers == 1 || M::kConsumers == 2 || M::kConsumers == 3;
  { M::kTakesTurns } -> std::convertible_to<bool>;
};

// Which tile comes next. It is made on the host, and one thread of each block then asks it about
// units in rising order. `scheduler::Dense` has a default for everything.
template <class S>
concept SchedulerPolicy =
    std::derived_from<S, scheduler::Dense> &&
    std::constructible_from<S, const Arguments&, const Schedule&, Coord, int, bool> &&
    requires(const S& s, int unit, scheduler::Seat seat, typename S::Progress progress) {
      { s.reach(unit, progress) } -> std::same_as<bool>;
      { s.work(unit, seat, progress) } -> std::same_as<scheduler::WorkTile>;
    };

// What becomes of a warp's sums. The object lasts as long as the warp.
template <class E>
concept EpiloguePolicy =
    requires(E& epilogue, typename E::Accumulators& d, epilogue::Target to, int step) {
      typename E::Params;
      typename E::Barriers;
      // Before or during a tile's main loop. Sources are requested once, and only if `run` follows.
      epilogue.prefetch(to, true);
      epilogue.request_sources(to);
      // If it is told that it may, it leaves its stores to the next tile's steps, or to `drain`.
      epilogue.run(d, to, true);
      epilogue.after_step(step);
      epilogue.drain();
      // Before the block ends.
      epilogue.finish();
    };

}  // namespace torchlass::gemm
