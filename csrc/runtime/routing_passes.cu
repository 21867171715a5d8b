#include "passes.h"
#include "torchlass/reference/routing.h"

namespace torchlass::runtime {

static void launch_by_token(void (*kernel)(pass::Combination), const pass::Combination& sum,
                            Stream stream) {
  const int64_t blocks =
      int64_t{sum.tokens} * ceil_div(sum.width, pass::kCombiningThreads * pass::kPackWidth);
  require(blocks <= INT_MAX, "an expert layer's output is too large");
  launch_pass(kernel, sum, blocks, pass::kCombiningThreads, stream);
}

void sort_choices(const pass::Sorting& sorting, std::optional<Stream> stream) {
  if (!stream) return reference::sort_choices(sorting);
  const int threads = std::clamp(round_up(sorting.tokens * sorting.top_k / 8, kWarpSize), kWarpSize,
                                 pass::kMaxSortingThreads);
  launch_pass(pass::sort_choices, sorting, sorting.experts + 1, threads, *stream);
}

void combine_slots(const pass::Combination& sum, std::optional<Stream> stream) {
  if (!stream) return reference::combine_slots(sum);
  with_common_type({sum.rows}, [&]<class Element>(Element) {
    launch_by_token(pass::combine_slots<Element>, sum, *stream);
  });
}

void spread_tokens(const pass::Combination& sum, std::optional<Stream> stream) {
  if (!stream) return reference::spread_tokens(sum);
  launch_by_token(pass::spread_tokens, sum, *stream);
}

void gate_rows(const pass::Gating& gating, std::optional<Stream> stream) {
  const bool is_backward = gating.weights;
  if (!stream)
    return (is_backward ? reference::gate_rows<true> : reference::gate_rows<false>)(gating);
  launch_pass(is_backward ? pass::gate_rows<true> : pass::gate_rows<false>, gating, gating.rows,
              pass::kGatingThreads, *stream);
}

void zero_tail(const pass::Tail& tail, std::optional<Stream> stream) {
  if (!stream) return reference::zero_tail(tail);
  launch_pass(pass::zero_tail, tail, card_of(stream->device).sms, pass::kTailThreads, *stream);
}

}  // namespace torchlass::runtime
