// What the passes that take pass::Rows share.
#pragma once

#include <algorithm>

#include "context.h"
#include "torchlass/launch/launch.h"
#include "torchlass/pass/pack.h"

namespace torchlass::runtime {

template <class Params>
void launch_pass(void (*kernel)(Params), const Params& params, int blocks, int threads,
                 Stream stream) {
  bind_context(stream.device);
  gemm::launch(kernel, params,
               {.blocks = blocks, .threads = threads, .start_early = has_dependent_launch(stream)},
               stream.handle);
}

// Calls `body` with the 16-bit type that all the given tensors have, or else with AnyType.
void with_common_type(std::initializer_list<pass::Rows> tensors, auto body) {
  const auto all_have = [&](pass::Type type) {
    return std::ranges::all_of(tensors,
                               [=](const auto& rows) { return !rows || rows.type == type; });
  };
  if (all_have(pass::Type::kBFloat16)) return body(bfloat16{});
  if (all_have(pass::Type::kFloat16)) return body(float16{});
  body(pass::AnyType{});
}

}  // namespace torchlass::runtime
