#include "passes.h"
#include "torchlass/pass/attention.h"
#include "torchlass/reference/attention.h"

namespace torchlass::runtime {
namespace {

// The last block of a row merges them all, one after the other.
constexpr int kMostAttentionParts = 32;

template <class Element>
void launch_attention(const pass::CachedAttention& args, const Scratch& scratch, Stream stream) {
  using Params = pass::AttentionParams;
  constexpr int kQueries = Params::kQueries;
  const pass::Rotation& rotation = args.rotation;
  Params params{args, pass::lanes_of_head(rotation.width), ceil_div(args.group(), kQueries)};
  const int units = rotation.batches * rotation.heads[1].count * params.units_per_key;
  const int sms = card_of(stream.device).sms;
  // Rows differ in length, so it takes more than one wave to keep every SM busy.
  params.most_parts = smaller(ceil_div(2 * Params::kBlocksPerSm * sms, units), kMostAttentionParts);
  params.most_parts =
      params.parts_of(args.window ? smaller(args.window, args.capacity) - 1 : args.capacity - 1);
  const int blocks = units * params.most_parts;
  if (params.most_parts > 1)
    params.parts =
        static_cast<float4*>(scratch(sizeof(float4) * blocks * kQueries * rotation.width));
  launch_pass(pass::attend<Element>, params, blocks, Params::kThreads, stream);
}

}  // namespace

void attend(const pass::CachedAttention& args, const Scratch& scratch,
            std::optional<Stream> stream) {
  if (!stream) return reference::attend(args);
  with_common_type({args.keys, args.values}, [&]<class Element>(Element) {
    launch_attention<Element>(args, scratch, *stream);
  });
}

}  // namespace torchlass::runtime
