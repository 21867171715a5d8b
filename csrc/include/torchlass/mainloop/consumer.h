#pragma once

#include <concepts>

#include "torchlass/epilogue/target.h"
#include "torchlass/mainloop/ring.h"

namespace torchlass::mainloop {

// What a warp knows of the tile that it multiplies. `first_step` allows for a split of K in a
// cluster, but not for one through a workspace.
template <class Operands>
struct CurrentTile {
  const Operands& operands;
  epilogue::Target target;
  int first_step;
};

// What every mainloop needs of the warp that runs it.
template <class C>
concept StepObserver = requires(C& consumer, int step) {
  // For `Ring::release`.
  { consumer.rank_to_release() } -> std::same_as<int>;
  // Every mainloop calls this once for each tile, as early as it can afford to.
  consumer.prepare_epilogue();
  // Called once a step's wgmmas are queued, for deferred stores, and the last's, for ping-pong.
  consumer.after_step(step);
  consumer.after_last_step();
};

// A mainloop asks for these where it needs them, since the largest tiles have no spare register.
template <class C>
concept Consumer = StepObserver<C> && requires(C& consumer) {
  { consumer.tile().target } -> std::convertible_to<epilogue::Target>;
  // For a mainloop whose two consumers take turns at each step.
  { consumer.step_turn() } -> std::same_as<Turn>;
};

}  // namespace torchlass::mainloop
