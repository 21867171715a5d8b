// The stream that brings decoding's weights to mma.sync.
//
// Each lane loads just the weights that it multiplies, so it needs no barrier for them, and can
// have any two rows: it takes a pair that RoPE or the gate combines. A unit is eight pairs, and a
// block's warps take its K in turn. Their loads run on into the block's next unit.
#pragma once

#include <concepts>

#include "torchlass/arch/memory.h"
#include "torchlass/arch/thread.h"
#include "torchlass/gemm/few_rows_sums.h"
#include "torchlass/launch/normed.h"

namespace torchlass::gemm {

// The parameter of decoding's kernel, and its FewRowsFinish (few_rows.h).
struct NormedParams : NormedLayers {
  static constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kPairs = 8;

  // `row_stride` is that of the input in shared memory, in chunks. Its padding keeps neighbouring
  // rows on different banks.
  int units = 0, steps, row_stride;
  // A row of the input is read by 2**team_bits warps.
  int team_bits = 0;
  // A quad's four chunks of a row fall into this many equal spans, each with one scale.
  int spans = 0;
  // The ring's length, and the size of one stage in chunks.
  int stages = 0, stage_size = 0;

  NormedParams(const NormedLayers& args, int step_depth)
      : NormedLayers(args),
        steps(ceil_div(args.depth, step_depth)),
        row_stride(steps * step_depth / Chunk::kElements + 4) {
    static_assert(kMaxNormedRows <= kWarps);
    while (larger(rows, 1) << team_bits <= kWarps / 2) ++team_bits;
    for (int i = 0; i < (is_gated ? 1 : count); ++i) units += ceil_div(layers[i].pairs, kPairs);
  }

  struct Target {
    int layer, pair, row;
    bool is_inside;
  };

  TORCHLASS_HOST_DEVICE Target target(int unit, Coord at) const {
    int layer = 0, first = unit * kPairs;
    while (first >= layers[layer].pairs) first -= round_up(layers[layer++].pairs, kPairs);
    return {layer, first + at.col, at.row, at.row < rows && first + at.col < layers[layer].pairs};
  }

  TORCHLASS_DEVICE void write(const Target& to, Array<float, 2> totals) const {
    finish(to.layer, to.pair, to.row, totals[0], totals[1]);
  }
};

// A scale as it is stored: up to two aligned words, and a byte that says how to read them.
struct ScaleSource {
  struct Word {
    const void* address;
    // How many of its first bytes are wanted.
    int bytes;
  };
  Word first, second;
  uint32_t tag;

  // The word that holds an element of 1, 2 or 4 bytes, up to that element's end.
  template <class Element>
  static TORCHLASS_DEVICE Word around(const Element* element) {
    const int offset = sizeof(Element) < 4 ? reinterpret_cast<uintptr_t>(element) % 4 : 0;
    return {reinterpret_cast<const char*>(element) - offset, offset + int{sizeof(Element)}};
  }
};

// How a weight is stored. Every thread constructs one while the previous kernel may be running.
template <class Format>
concept NormedFormat = requires(const Format format, const NormedParams params,
                                NormedParams::Place place, const Chunk chunk) {
  Format(params);
  { Format::kBits } -> std::convertible_to<int>;
  { Format::row(params, place) } -> std::same_as<const Chunk*>;
  // Takes a chunk and its scale, and gives a function from 0, 1 and so on to its values, in eights.
  { format.decoder(params, chunk, 0u)(0) } -> std::same_as<Chunk>;
  // A decoder may reorder each eight values along K. This says which of them comes at a place.
  { Format::neighbour_at(0) } -> std::same_as<int>;
  // Returns the sum, or computes it again from the input if the decoder has overflowed.
  { Format::mend(0.f, params, place, static_cast<float (*)(int)>(nullptr)) } -> std::same_as<float>;
  requires Format::kBits == 16 || requires(typename Format::Scales scales) {
    // How many values of a row are sure to share a scale, if its depth is a multiple of that.
    { Format::group_size(params) } -> std::same_as<int>;
    scales = {params, place};
    { scales.source(params, 0) } -> std::same_as<ScaleSource>;
    // Turns a ScaleSource's two words and its tag into the scale that `decoder` takes.
    { Format::scale(params, 0u, 0u, 0u) } -> std::same_as<uint32_t>;
  };
};

// For formats that decode every value, in the order of K.
struct PlainFormat {
  TORCHLASS_DEVICE explicit PlainFormat(const NormedParams&) {}
  static constexpr TORCHLASS_DEVICE int neighbour_at(int place) { return place; }
  static TORCHLASS_DEVICE float mend(float sum, const auto&...) { return sum; }
};

struct WideFormat : PlainFormat {
  using PlainFormat::PlainFormat;
  using Element = bfloat16;
  static constexpr int kBits = 16;
  struct Scales {};

  static TORCHLASS_DEVICE const Chunk* row(const NormedParams& params, NormedParams::Place place) {
    const pass::Rows& weight = params.layers[place.layer].weight;
    return reinterpret_cast<const Chunk*>(static_cast<const uint16_t*>(weight.data) +
                                          weight.offset(unsigned(place.col)));
  }

  static TORCHLASS_DEVICE auto decoder(const NormedParams&, const Chunk& chunk, uint32_t) {
    return [chunk](int) { return chunk; };
  }
};

// In a step a lane has two chunks of each of its rows, which pass through its own slots of a ring.
// Each lane of a quad also brings the scales of one of those four, for the whole quad. Past the end
// of K, values and scales are zero.
template <class Format>
class WeightStream {
  using P = NormedParams;
  // A chunk of the weight is multiplied by `kRun` chunks of the input.
  static constexpr int kRun = 16 / Format::kBits, kValues = kRun * Chunk::kElements, kChunks = 4;
  static constexpr bool kHasScales = Format::kBits < 16;

  // A stage has its chunks, and then one of these for each span.
  struct StagedScales {
    uint32_t first[P::kThreads], second[P::kThreads];
    uint8_t tags[P::kThreads];
  };

 public:
  using Element = typename Format::Element;
  static constexpr int kStep = P::kWarps * 8 * kValues;
  // With scales, a longer ring is slower.
  static constexpr int kMaxStages = kHasScales ? 2 : 4;

  // Fills in all but the number of stages, which depends on the card.
  static P params_of(const NormedLayers& args) {
    P params(args, kStep);
    if constexpr (kHasScales) {
      const int span = smaller(Format::group_size(params), args.depth & -args.depth);
      params.spans = larger(4 * kValues / span, 1);
    }
    params.stage_size = kChunks * P::kThreads + params.spans * sizeof(StagedScales) / Chunk::kBytes;
    return params;
  }

  // Where a chunk of the input lies in shared memory. Those that a quad reads at once are adjacent.
  static TORCHLASS_DEVICE int slot_of(unsigned chunk) {
    return chunk - chunk % (4 * kRun) + chunk % kRun * 4 + chunk / kRun % 4;
  }

  // It only prefetches, since the previous kernel may still be running.
  TORCHLASS_DEVICE WeightStream(const P& params, Chunk* ring)
      : params_(params), format_(params), ring_(ring) {
    static_assert(NormedFormat<Format>);
    next_.locate(params);
    Cursor ahead = next_;
    TORCHLASS_NO_UNROLL
    for (int i = 0; i < kMaxStages && ahead.has_unit(params); ++i) {
      const int k = quad_depth(ahead.step, in_quad() % 2);
      if (k < params.depth) {
        arch::prefetch_l2((in_quad() < 2 ? ahead.rows[0] : ahead.rows[1]) + k / kValues);
        if constexpr (kHasScales) {
          const ScaleSource source = ahead.scales.source(params, k);
          arch::prefetch_l2(source.first.address);
          if (source.second.bytes) arch::prefetch_l2(source.second.address);
        }
      }
      ahead.advance(params);
    }
  }

  TORCHLASS_DEVICE void start() {
    TORCHLASS_NO_UNROLL
    for (int stage = 0; stage < params_.stages; ++stage) request();
  }

  // Multiplies the oldest stage by the lane's row of the input, and refills that stage. Each of a
  // row's two chunks has sums of its own, so that its products need not wait for the other's.
  TORCHLASS_DEVICE void multiply(Array<WarpSums<Element>, 2>& sums, const Chunk* input, int step) {
    arch::cp_async_wait<kMaxStages - 1>();
    if (params_.stages < kMaxStages) arch::cp_async_wait<0>();
    const Array<Chunk, kChunks> chunks{*slot(0), *slot(1), *slot(2), *slot(3)};
    const Array<uint32_t, kChunks> scales = read_scales();
    const auto decoder = [&](int i) { return format_.decoder(params_, chunks[i], scales[i]); };
    const Chunk* const run = input + quad_depth(step, 0) / Chunk::kElements + in_quad();
    TORCHLASS_UNROLL
    for (int i = 0; i < 2 * kRun; ++i) {
      const int chunk = i % 2, part = i / 2;
      sums[chunk].multiply(run[4 * (chunk * kRun + part)], decoder(chunk)(part),
                           decoder(2 + chunk)(part));
    }
    request();
  }

 private:
  // What is to be asked for next.
  struct Cursor {
    int unit = blockIdx.x, step = 0;
    const Chunk* rows[2];
    typename Format::Scales scales;

    TORCHLASS_DEVICE bool has_unit(const P& params) const { return unit < params.units; }

    TORCHLASS_DEVICE void advance(const P& params) {
      if (++step != params.steps) return;
      step = 0, unit += gridDim.x;
      if (has_unit(params)) locate(params);
    }

    // Past the last pair, a lane repeats that one.
    TORCHLASS_DEVICE void locate(const P& params) {
      const auto own = params.target(unit, {0, int(threadIdx.x % kWarpSize / 4)});
      const auto [top, bottom] =
          params.places(own.layer, smaller(own.pair, params.layers[own.layer].pairs - 1)).items;
      rows[0] = Format::row(params, top), rows[1] = Format::row(params, bottom);
      if constexpr (kHasScales) {
        const bool is_top = in_quad() < 2;
        scales = {params, {is_top ? top.layer : bottom.layer, is_top ? top.col : bottom.col}};
      }
    }
  };

  static TORCHLASS_DEVICE unsigned in_quad() { return threadIdx.x % 4; }

  // Where a quad's first or second chunks start along K.
  static TORCHLASS_DEVICE unsigned quad_depth(int step, int chunk) {
    return step * kStep + (threadIdx.x / kWarpSize * 2 + chunk) * 4 * kValues;
  }

  // It commits past the last unit too, so that the count of pending groups stays the same.
  TORCHLASS_DEVICE void request() {
    if (next_.has_unit(params_)) {
      TORCHLASS_UNROLL
      for (int i = 0; i < kChunks; ++i) {
        const unsigned k = quad_depth(next_.step, i % 2) + in_quad() * kValues;
        const bool is_inside = k < params_.depth;
        arch::cp_async<Chunk::kBytes>(slot(i), next_.rows[i / 2] + (is_inside ? k / kValues : 0),
                                      is_inside ? Chunk::kBytes : 0);
      }
      if constexpr (kHasScales) request_scales();
      next_.advance(params_);
    }
    // Any sooner, the next kernel's prefetches would hold up these loads.
    if (!next_.has_unit(params_)) arch::admit_next_kernel();
    arch::cp_async_commit();
    if (++stage_ == params_.stages) stage_ = 0;
  }

  TORCHLASS_DEVICE void request_scales() const {
    unsigned k = quad_depth(next_.step, in_quad() % 2);
    int span = 0;
    TORCHLASS_NO_UNROLL
    do {
      const bool is_inside = k < params_.depth;
      const auto [first, second, tag] = next_.scales.source(params_, is_inside ? k : 0);
      StagedScales& to = staged_scales(span);
      arch::cp_async<4>(&to.first[threadIdx.x], first.address, is_inside ? first.bytes : 0);
      if (second.bytes)
        arch::cp_async<4>(&to.second[threadIdx.x], second.address, is_inside ? second.bytes : 0);
      to.tags[threadIdx.x] = tag;
      k += 4 * kValues >> params_.spans / 2;
    } while (++span < params_.spans);
  }

  // The scales of the lane's four chunks.
  TORCHLASS_DEVICE Array<uint32_t, kChunks> read_scales() const {
    Array<uint32_t, kChunks> scales{};
    if constexpr (kHasScales) {
      int span = 0;
      TORCHLASS_NO_UNROLL
      do {
        const StagedScales& from = staged_scales(span);
        const uint32_t own = Format::scale(params_, from.first[threadIdx.x],
                                           from.second[threadIdx.x], from.tags[threadIdx.x]);
        TORCHLASS_UNROLL
        for (int i = 0; i < kChunks; ++i) {
          const uint32_t shared = __shfl_sync(~0u, own, i, 4);
          if (span == in_quad() * params_.spans / 4) scales[i] = shared;
        }
      } while (++span < params_.spans);
    }
    return scales;
  }

  TORCHLASS_DEVICE Chunk* stage() const { return ring_ + stage_ * params_.stage_size; }
  TORCHLASS_DEVICE Chunk* slot(int chunk) const {
    return stage() + chunk * P::kThreads + threadIdx.x;
  }
  TORCHLASS_DEVICE StagedScales& staged_scales(int span) const {
    return reinterpret_cast<StagedScales*>(stage() + kChunks * P::kThreads)[span];
  }

  const P& params_;
  Format format_;
  Chunk* ring_;
  Cursor next_;
  int stage_ = 0;
};

}  // namespace torchlass::gemm
