// What decoding's attention must compute, a head at a time and in double.
#pragma once

#include <algorithm>
#include <vector>

#include "torchlass/launch/attention.h"
#include "torchlass/reference/rows.h"

namespace torchlass::reference {

inline void attend(const pass::CachedAttention& args) {
  const pass::Rotation& rotation = args.rotation;
  const int width = rotation.width;
  const auto& [queries, keys] = rotation.heads.items;
  for (int row = 0; row < rotation.batches; ++row) {
    const auto prepared = [&](const pass::Heads& heads, int head) {
      const Row x = read_row(heads.input, width, row, head);
      const double scale = heads.weight ? inverse_rms(x, rotation.epsilon) : 1;
      const Row normal = x * scale * factors_of(heads.weight, width, rotation.weight_offset);
      return rotated(rotation, normal, row, 0, false);
    };
    const auto [begin, end] = args.past(*args.position, args.starts[row]);
    for (int head = 0; head < keys.count; ++head) {
      write_row(prepared(keys, head), args.keys, row, head, end);
      write_row(read_row(args.value, width, row, head), args.values, row, head, end);
    }
    for (int head = 0; head < queries.count; ++head) {
      const Row query = prepared(queries, head);
      const int shared = head / args.group();
      std::vector<std::pair<double, int>> scores;
      for (int slot = begin; slot <= end; ++slot) {
        if (slot < end && !args.mask_of(row)[slot]) continue;
        const double score =
            Row(query * read_row(args.keys, width, row, shared, slot)).sum() * args.scale;
        scores.emplace_back(args.softcap ? args.softcap * std::tanh(score / args.softcap) : score,
                            slot);
      }
      const double top = std::ranges::max(scores).first;
      Row sum(width);
      double total = 0;
      for (const auto& [score, slot] : scores) {
        sum += std::exp(score - top) * read_row(args.values, width, row, shared, slot);
        total += std::exp(score - top);
      }
      write_row(sum / total, args.output, row, head);
    }
  }
}

}  // namespace torchlass::reference
