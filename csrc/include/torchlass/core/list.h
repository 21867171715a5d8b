#pragma once

#include <tuple>
#include <utility>

#include "torchlass/core/macros.h"

namespace torchlass {

template <class... Items>
struct List {
  static constexpr int kSize = sizeof...(Items);
  template <int kIndex>
  using At = std::tuple_element_t<kIndex, std::tuple<Items...>>;

  // Calls `body.operator()<item, its index>()` for each in turn.
#pragma nv_exec_check_disable
  template <int kIndex = 0, class Body>
  static TORCHLASS_HOST_DEVICE constexpr void for_each(Body&& body) {
    if constexpr (kIndex < kSize) {
      body.template operator()<At<kIndex>, kIndex>();
      for_each<kIndex + 1>(body);
    }
  }
};

}  // namespace torchlass
