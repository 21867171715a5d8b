// What the passes around an expert layer's GEMMs must compute.
#pragma once

#include <algorithm>
#include <numeric>

#include "torchlass/pass/gate.h"
#include "torchlass/pass/routing.h"
#include "torchlass/reference/rows.h"

namespace torchlass::reference {

inline void sort_choices(const pass::Sorting& sorting) {
  const int count = sorting.tokens * sorting.top_k;
  const auto key = [&](int64_t index) {
    return std::min<uint64_t>(sorting.choices[index], sorting.experts);
  };
  std::iota(sorting.order, sorting.order + count, 0);
  std::ranges::stable_sort(sorting.order, sorting.order + count, {}, key);
  for (int slot = 0; slot < count; ++slot) {
    const int64_t index = sorting.order[slot];
    sorting.slots[index] = key(index) < uint64_t(sorting.experts) ? slot : -1;
    sorting.sources[slot] = index / sorting.top_k;
  }
  for (int expert = 0; expert < sorting.experts; ++expert) {
    sorting.group_ends[expert] =
        std::ranges::upper_bound(sorting.order, sorting.order + count, uint64_t(expert), {}, key) -
        sorting.order;
  }
}

inline void combine_slots(const pass::Combination& sum) {
  for (int token = 0; token < sum.tokens; ++token) {
    Row total(sum.width);
    for (const pass::Rows& addend : sum.addends.items) total += read_row(addend, sum.width, token);
    for (int choice = 0; choice < sum.top_k; ++choice) {
      const int slot = pass::slot_of(sum, token, choice);
      if (slot >= 0)
        total += double{pass::weight_of(sum, token, choice)} * read_row(sum.rows, sum.width, slot);
    }
    write_row(total, sum.output, token);
  }
}

inline void spread_tokens(const pass::Combination& sum) {
  for (int choice = 0; choice < sum.tokens * sum.top_k; ++choice) {
    if (const int slot = sum.slots[choice]; slot >= 0)
      write_row(read_row(sum.output, sum.width, choice / sum.top_k), sum.rows, slot);
  }
}

template <bool kBackward>
void gate_rows(const pass::Gating& gating) {
  for (int index = 0; index < gating.rows; ++index) {
    pass::GatedRow<kBackward> row(gating, index);
    epilogue::with_activation(gating.activation,
                              [&](auto activation) { row.run_elements(activation, 0, 1); });
    if (kBackward) gating.weight_gradients[index] = row.weight_gradient();
  }
}

inline void zero_tail(const pass::Tail& tail) {
  std::fill(tail.data + pass::grouped_rows(tail, 0, 1) * tail.row_halves,
            tail.data + tail.rows * tail.row_halves, 0);
}

}  // namespace torchlass::reference
