// Decoding's attention: the heads' norms, RoPE, the append to the cache, and the softmax over it.
//
// A block has one row's head of keys, and a few of the heads of queries that share it. Its teams of
// lanes take the keys in turn, each with a running softmax, and meet once in shared memory. With so
// few queries, reading the cache takes longer than the FMAs do.
//
// A long row is cut into parts, with a block each. The last to end merges them in a fixed order.
#pragma once

#include <cfloat>

#include "torchlass/arch/math.h"
#include "torchlass/arch/memory.h"
#include "torchlass/launch/attention.h"
#include "torchlass/pass/head_lane.h"

namespace torchlass::pass {

// One column of a softmax's weighted sum over some keys. Its weights are exp2(score - top).
struct PartialSoftmax {
  float top, total, sum;

  static TORCHLASS_DEVICE PartialSoftmax merge(int count, auto part_at) {
    PartialSoftmax all{-FLT_MAX, 0, 0};
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      const PartialSoftmax part = part_at(i);
      const float top = fmaxf(all.top, part.top);
      const float old = arch::exp2(all.top - top), added = arch::exp2(part.top - top);
      all = {top, fmaf(all.total, old, part.total * added), fmaf(all.sum, old, part.sum * added)};
    }
    return all;
  }
};

struct AttentionParams : CachedAttention {
  static constexpr int kThreads = 256, kBlocksPerSm = 2;
  // The heads of queries that a block has. More would leave registers for only one block an SM.
  static constexpr int kQueries = 2;
  // A row gets one part for every this many keys of each team. Handing a part over takes as long as
  // those keys do.
  static constexpr int kFewestKeys = 16;

  // A team has `lanes` lanes. A unit is the heads that one block takes: a head of keys has
  // `units_per_key` of them, and each is launched as `most_parts` blocks.
  int lanes, units_per_key, most_parts;
  // A PartialSoftmax for each block and each of its columns. The fourth float is not used.
  float4* parts;

  TORCHLASS_HOST_DEVICE int parts_of(int keys) const {
    return larger(1, smaller(ceil_div(keys, kFewestKeys * kThreads / lanes), most_parts));
  }
};

// `Element` is the cache's type.
template <class Element>
class AttentionLane : HeadLane {
  using P = AttentionParams;
  static constexpr int kQueries = P::kQueries;
  // In a step, a team takes this many keys.
  static constexpr int kKeys = std::is_same_v<Element, AnyType> ? 2 : 4, kStepsAhead = 4;

 public:
  TORCHLASS_DEVICE explicit AttentionLane(const P& params)
      : HeadLane(params.rotation, params.lanes),
        params_(params),
        teams_(P::kThreads / lanes_),
        team_(threadIdx.x / lanes_),
        unit_(blockIdx.x / params.most_parts),
        part_(blockIdx.x - unit_ * params.most_parts) {
    const int key = unit_ / params.units_per_key;
    row_ = key / rotation_.heads[1].count, head_ = key - row_ * rotation_.heads[1].count;
    first_query_ = (unit_ - key * params.units_per_key) * kQueries;
  }

  // Only hints, since the previous kernel may still be running.
  TORCHLASS_DEVICE void prefetch() const {
    const Span span = own_span();
    TORCHLASS_NO_UNROLL
    for (int step = 0; step < kStepsAhead; ++step)
      prefetch_step(span.begin + step * kKeys * teams_, span.end);
  }

  TORCHLASS_DEVICE void run() {
    const Span span = own_span();
    if (part_ >= span.parts) return;
    start(span.own_slot);
    TORCHLASS_NO_UNROLL
    for (int first = span.begin; first < span.end; first += kKeys * teams_) step(first, span.end);
    finish(span.parts);
  }

 private:
  struct Span {
    int begin, end, parts, own_slot;
  };

  TORCHLASS_DEVICE bool has_columns() const { return col_ < rotation_.width; }

  // This block's part of the row. The counts are read past L1, where `prefetch` may have left
  // values from before the previous kernel ended.
  TORCHLASS_DEVICE Span own_span() const {
    const auto [begin, end] = params_.past(__ldcg(params_.position), __ldcg(params_.starts + row_));
    const int parts = params_.parts_of(end - begin), each = ceil_div(end - begin, parts);
    const int first = begin + smaller(part_, parts) * each;
    return {first, smaller(first + each, end), parts, end};
  }

  TORCHLASS_DEVICE int64_t place(const Rows& cache, int slot) const {
    return cache.offset(row_, head_, slot) + col_;
  }

  TORCHLASS_DEVICE void prefetch_step(int first, int end) const {
    // The lanes of a team take its keys and its values, and each goes along one row.
    TORCHLASS_NO_UNROLL
    for (int i = col_ / kPackWidth; i < 2 * kKeys; i += lanes_) {
      const Rows& cache = i % 2 ? params_.values : params_.keys;
      const int slot = first + i / 2 * teams_ + team_;
      if (slot >= end) break;
      TORCHLASS_NO_UNROLL
      for (int col = 0; col < rotation_.width; col += cache.is_wide() ? 32 : 64)
        arch::prefetch_l2(cache.at(cache.offset(row_, head_, slot) + col));
    }
  }

  TORCHLASS_DEVICE float score(const Floats& query, const Floats& key) const {
    return sum(dot(query, key)) * params_.scale;
  }

  // Applies the soft cap, and scales the scores for exp2.
  template <int kCount>
  TORCHLASS_DEVICE void cap(Array<float, kCount>& scores) const {
    if (params_.softcap) {
      TORCHLASS_UNROLL
      for (float& x : scores.items) x = params_.softcap * tanhf(__fdividef(x, params_.softcap));
    }
    TORCHLASS_UNROLL
    for (float& x : scores.items) x *= float(M_LOG2E);
  }

  // The new token is the first team's first key, so no block reads the slot that it is written to.
  TORCHLASS_DEVICE void start(int slot) {
    const auto& [queries, keys] = rotation_.heads.items;
    const auto read = [&](const Rows& rows, int head) {
      return AnyPack::read(rows, rows.offset(row_, head) + col_, has_columns());
    };
    const int group = params_.group();
    TORCHLASS_UNROLL
    for (int q = 0; q < kQueries; ++q)
      queries_[q] = read(queries.input, head_ * group + smaller(first_query_ + q, group - 1));
    Floats key = read(keys.input, head_);
    const Floats value = read(params_.value, head_);
    if (rotation_.rotated) {
      key = rotated(key, keys.weight, coefficients(keys.weight, row_, 0, has_columns()));
      const Coefficients by = coefficients(queries.weight, row_, 0, has_columns());
      TORCHLASS_UNROLL
      for (Floats& query : queries_.items) query = rotated(query, queries.weight, by);
    }

    const bool has_token = part_ == 0 && team_ == 0;
    if (has_token && first_query_ == 0 && has_columns()) {
      Pack<Element>::write(params_.keys, place(params_.keys, slot), key);
      Pack<Element>::write(params_.values, place(params_.values, slot), value);
    }
    TORCHLASS_UNROLL
    for (int q = 0; q < kQueries; ++q) tops_[q] = score(queries_[q], key);
    cap(tops_);
    TORCHLASS_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      // The new token's weight is exp2(0), or NaN if its score is not finite.
      totals_[q] = has_token ? 1 + 0 * tops_[q] : 0;
      tops_[q] = has_token ? tops_[q] : -FLT_MAX;
      sums_[q] = has_token ? value : Floats{};
    }
  }

  TORCHLASS_DEVICE void step(int first, int end) {
    Array<Pack<Element>, kKeys> keys, values;
    Array<bool, kKeys> is_seen;
    TORCHLASS_UNROLL
    for (int i = 0; i < kKeys; ++i) {
      const int slot = first + i * teams_ + team_;
      keys[i].load(params_.keys, place(params_.keys, slot), slot < end && has_columns());
      values[i].load(params_.values, place(params_.values, slot), slot < end && has_columns());
      is_seen[i] = params_.mask_of(row_)[smaller(slot, end - 1)] & (slot < end);
    }
    prefetch_step(first + kStepsAhead * kKeys * teams_, end);

    Array<float, kKeys * kQueries> weights;
    TORCHLASS_UNROLL
    for (int i = 0; i < kKeys; ++i) {
      const Floats key = keys[i].widen(params_.keys);
      TORCHLASS_UNROLL
      for (int q = 0; q < kQueries; ++q) weights[q * kKeys + i] = score(queries_[q], key);
    }
    cap(weights);
    TORCHLASS_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      float top = tops_[q];
      TORCHLASS_UNROLL
      for (int i = 0; i < kKeys; ++i) top = is_seen[i] ? fmaxf(top, weights[q * kKeys + i]) : top;
      const float decay = arch::exp2(tops_[q] - top);
      tops_[q] = top, totals_[q] *= decay;
      TORCHLASS_UNROLL
      for (float& sum : sums_[q].items) sum *= decay;
    }
    TORCHLASS_UNROLL
    for (int i = 0; i < kKeys; ++i) {
      if (!is_seen[i]) continue;
      const Floats value = values[i].widen(params_.values);
      TORCHLASS_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        const float weight = arch::exp2(weights[q * kKeys + i] - tops_[q]);
        totals_[q] += weight;
        TORCHLASS_UNROLL
        for (int j = 0; j < kPackWidth; ++j) sums_[q][j] = fmaf(weight, value[j], sums_[q][j]);
      }
    }
  }

  // Calls `body` with the queries and columns that this thread finishes.
  TORCHLASS_DEVICE void for_own_columns(auto body) const {
    const int width = rotation_.width, queries = smaller(kQueries, params_.group() - first_query_);
    TORCHLASS_NO_UNROLL
    for (int i = threadIdx.x; i < queries * width; i += P::kThreads) body(i, i / width, i % width);
  }

  TORCHLASS_DEVICE void write(int query, int col, const PartialSoftmax& all) const {
    const int head = head_ * params_.group() + first_query_ + query;
    params_.output.set_element(params_.output.offset(row_, head) + col, all.sum / all.total);
  }

  TORCHLASS_DEVICE void finish(int parts) const {
    __shared__ float2 weights[kQueries][P::kThreads];
    __shared__ alignas(16) Floats sums[kQueries][P::kThreads];
    TORCHLASS_UNROLL
    for (int q = 0; q < kQueries; ++q)
      weights[q][threadIdx.x] = {tops_[q], totals_[q]}, sums[q][threadIdx.x] = sums_[q];
    __syncthreads();

    const int columns = kQueries * rotation_.width;
    float4* const of_unit = params_.parts + int64_t{unit_} * params_.most_parts * columns;
    for_own_columns([&](int i, int query, int col) {
      const auto all = PartialSoftmax::merge(teams_, [&](int team) -> PartialSoftmax {
        const float2 of_team = weights[query][team * lanes_];
        return {of_team.x, of_team.y,
                sums[query][team * lanes_ + col / kPackWidth][col % kPackWidth]};
      });
      if (parts == 1) return write(query, col, all);
      of_unit[part_ * columns + i] = {all.top, all.total, all.sum};
    });
    if (parts == 1 || !is_last_of(parts)) return;
    for_own_columns([&](int i, int query, int col) {
      write(query, col, PartialSoftmax::merge(parts, [&](int part) -> PartialSoftmax {
              const float4 found = __ldcg(of_unit + part * columns + i);
              return {found.x, found.y, found.z};
            }));
    });
  }

  // The fences release this block's part, and acquire the others'. The counter wraps to zero.
  TORCHLASS_DEVICE bool is_last_of(int parts) const {
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
      __threadfence();
      is_last = atomicInc(params_.counters + unit_, parts - 1) == parts - 1;
      __threadfence();
    }
    return __syncthreads_or(is_last);
  }

  const P& params_;
  int teams_, team_, unit_, part_, row_, head_, first_query_;
  Array<Floats, kQueries> queries_, sums_;
  Array<float, kQueries> tops_, totals_;
};

template <class Element>
__global__ void __launch_bounds__(AttentionParams::kThreads, AttentionParams::kBlocksPerSm)
    attend(const __grid_constant__ AttentionParams params) {
  AttentionLane<Element> lane(params);
  lane.prefetch();
  arch::wait_for_previous_kernel();
  arch::admit_next_kernel();
  lane.run();
}

}  // namespace torchlass::pass
