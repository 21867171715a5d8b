// The streams that bring decoding's weights to mma.sync.
//
// Each lane loads just the weights that it multiplies, so it needs no barrier for them, and can
// have any two rows: it takes a pair that RoPE or the gate combines. A unit is eight pairs, and a
// block's warps take its K in turn. Their loads run on into the block's next unit.
#pragma once

#include <concepts>

#include "torchlass/arch/memory.h"
#include "torchlass/gemm/few_rows_sums.h"
#include "torchlass/launch/normed.h"
#include "torchlass/pass/pack.h"
#include "torchlass/warp/pair_decoder.h"

namespace torchlass::gemm {

// Decoding's Finish.
struct NormedParams : NormedLayers {
  static constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kPairs = 8;

  // The stride is of the input in shared memory, in chunks. Its padding keeps two rows on other
  // banks.
  int units = 0, steps, row_stride;

  NormedParams(const NormedLayers& args, int step_depth)
      : NormedLayers(args),
        steps(ceil_div(args.depth, step_depth)),
        row_stride(steps * step_depth / Chunk::kElements + 4) {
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

// It lies between a thread's weights and its sums, and may have `kRingBytes` of shared memory.
template <class Stream>
concept NormedStream = requires(Stream stream, const NormedParams params, Chunk* shared,
                                WarpSums<typename Stream::Element> sums) {
  Stream(params, shared);
  // Only hints, since the previous kernel may still be running.
  stream.prefetch();
  stream.start();
  // Takes the lane's row of the input and the next step, which is `kStep` deep, and asks for
  // another.
  stream.multiply(sums, shared, 0);
  // Gives the true product of a weight's row and the input's, from the sum that was found.
  { Stream::mend(0.f, params, NormedParams::Place{}, shared) } -> std::same_as<float>;
};

// A lane's walk through its block's units. In a step it has two chunks of each of its rows. Each
// meets `kRun` chunks of the input.
template <int kRun>
class LaneSteps {
 public:
  static constexpr int kValues = kRun * Chunk::kElements;
  static constexpr int kStep = NormedParams::kWarps * 8 * kValues;

  // The place along K of one of a lane's two chunks.
  static TORCHLASS_DEVICE int depth_of(int step, int chunk) {
    return step * kStep + (threadIdx.x / kWarpSize * 8 + chunk * 4 + threadIdx.x % 4) * kValues;
  }

  // The input's chunks that a quad reads at once lie side by side.
  static TORCHLASS_DEVICE int slot_of(unsigned chunk) {
    return chunk - chunk % (4 * kRun) + chunk % kRun * 4 + chunk / kRun % 4;
  }

 protected:
  TORCHLASS_DEVICE explicit LaneSteps(const NormedParams& params) : params_(params) {}

  TORCHLASS_DEVICE bool has_unit() const { return unit_ < params_.units; }

  // Returns whether a unit has ended.
  TORCHLASS_DEVICE bool advance() {
    if (++step_ != params_.steps) return false;
    step_ = 0, unit_ += gridDim.x;
    return true;
  }

  // Calls `body` with each half of the lane's pair, its layer and its row. Past the last pair, a
  // lane repeats that one.
  TORCHLASS_DEVICE void for_own_rows(auto body) const {
    if (!has_unit()) return;
    const auto own = params_.target(unit_, {0, int(threadIdx.x % kWarpSize / 4)});
    const auto places =
        params_.places(own.layer, smaller(own.pair, params_.layers[own.layer].pairs - 1));
    TORCHLASS_UNROLL
    for (int half = 0; half < 2; ++half) body(half, places[half].layer, places[half].col);
  }

  // Calls `body` with each chunk of the input that the lane meets in a step, which of the lane's
  // two chunks it meets, and its place in that run.
  static TORCHLASS_DEVICE void for_each_input(const Chunk* input, int step, auto body) {
    TORCHLASS_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Chunk* const run = input + slot_of(depth_of(0, 0) / Chunk::kElements) +
                               (step * kStep + i * 4 * kValues) / Chunk::kElements;
      TORCHLASS_UNROLL
      for (int j = 0; j < kRun; ++j) body(run[4 * j], i, j);
    }
  }

  const NormedParams& params_;
  // What is to be asked for next.
  int unit_ = blockIdx.x, step_ = 0;
};

// They pass through the lane's own slots of a ring.
class WideStream : public LaneSteps<1> {
  using P = NormedParams;
  static constexpr int kStages = 4, kChunks = 4;

 public:
  using Element = bfloat16;
  static constexpr int kRingBytes = kStages * kChunks * P::kThreads * Chunk::kBytes;

  TORCHLASS_DEVICE WideStream(const P& params, Chunk* ring)
      : LaneSteps(params), slots_(ring + threadIdx.x) {
    locate();
  }

  TORCHLASS_DEVICE void prefetch() const {
    for (int i = 0; i < 2 * kStages; ++i) {
      const int k = depth_of(i / 2, threadIdx.x % 2);
      if (k < params_.depth && threadIdx.x % 4 < 2) arch::prefetch_l2(rows_[i % 2] + k);
    }
  }

  TORCHLASS_DEVICE void start() {
    TORCHLASS_NO_UNROLL
    for (int stage = 0; stage < kStages; ++stage) request();
  }

  TORCHLASS_DEVICE void multiply(WarpSums<Element>& sums, const Chunk* input, int step) {
    arch::cp_async_wait<kStages - 1>();
    const Array<Chunk, kChunks> chunks{*slot(0), *slot(1), *slot(2), *slot(3)};
    TORCHLASS_UNROLL
    for (int i = 0; i < 2; ++i)
      sums.multiply(input[depth_of(step, i) / kValues], chunks[i], chunks[2 + i]);
    request();
  }

  static TORCHLASS_DEVICE float mend(float sum, const auto&...) { return sum; }

 private:
  // It commits past the last unit too, so that the count of pending groups stays the same.
  TORCHLASS_DEVICE void request() {
    if (has_unit()) {
      TORCHLASS_UNROLL
      for (int i = 0; i < kChunks; ++i) {
        const int k = depth_of(step_, i % 2);
        const bool is_inside = k < params_.depth;
        arch::cp_async<Chunk::kBytes>(slot(i), rows_[i / 2] + (is_inside ? k : 0),
                                      is_inside ? Chunk::kBytes : 0);
      }
      if (advance()) locate();
    }
    arch::cp_async_commit();
    stage_ = (stage_ + 1) % kStages;
  }

  TORCHLASS_DEVICE Chunk* slot(int chunk) const {
    return slots_ + (stage_ * kChunks + chunk) * P::kThreads;
  }

  TORCHLASS_DEVICE void locate() {
    for_own_rows([&](int half, int layer, unsigned col) {
      const pass::Rows& weight = params_.layers[layer].weight;
      rows_[half] = static_cast<const Element*>(weight.data) + weight.offset(col);
    });
  }

  Chunk* slots_;
  const Element* rows_[2];
  int stage_ = 0;
};

// They come a step ahead, straight into registers, which takes room in L1. A chunk lies within one
// group.
template <class Element_, int kBits>
class PackedStream : public LaneSteps<16 / kBits> {
  using P = NormedParams;
  using Steps = LaneSteps<16 / kBits>;
  using Steps::advance, Steps::depth_of, Steps::has_unit, Steps::kValues, Steps::params_,
      Steps::step_;

 public:
  using Element = Element_;
  static constexpr int kRingBytes = 0;

  TORCHLASS_DEVICE PackedStream(const P& params, Chunk*)
      : Steps(params), decoder_(params.layers[0].packing.format) {
    locate();
  }

  TORCHLASS_DEVICE void prefetch() const {
    const int k = depth_of(threadIdx.x % 4, 0);
    if (k >= params_.depth) return;
    TORCHLASS_UNROLL
    for (const Row& row : rows_) {
      arch::prefetch_l2(row.values + k / kValues);
      arch::prefetch_l2(row.scales + (k >> params_.layers[0].packing.group_bits));
    }
  }

  TORCHLASS_DEVICE void start() { request(); }

  TORCHLASS_DEVICE void multiply(WarpSums<Element>& sums, const Chunk* input, int step) {
    if (kBits == 8 && params_.layers[0].packing.format == Packing::kE4m3) {
      // A NaN spoils its row's sum, so it may as well spoil its chunk's scale.
      TORCHLASS_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (Numeric<e4m3>::has_nan(chunks_[i].words)) scales_[i] = 0xffff;
      }
    }
    Array<typename Decoder::Group, 4> groups;
    TORCHLASS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t zero = words_[i] >> (shifts_[i / 2] & 31) & ((1 << kBits) - 1);
      groups[i] = decoder_.group(zero | scales_[i] << 16);
    }
    const Array<Chunk, 4> chunks = chunks_;
    if (has_unit()) request();
    Steps::for_each_input(input, step, [&](Chunk values, int i, int part) {
      sums.multiply(values, decode(chunks[i], part, groups[i]),
                    decode(chunks[2 + i], part, groups[2 + i]));
    });
  }

  // Computes a sum again if it is not finite, since bfloat16's largest scales overflow the decoder.
  static TORCHLASS_DEVICE float mend(float sum, const P& params, P::Place place,
                                     const Chunk* input) {
    if (!std::is_same_v<Element, bfloat16> || isfinite(sum)) return sum;
    const NormedLayer& layer = params.layers[place.layer];
    const auto* const row =
        reinterpret_cast<const uint8_t*>(layer.weight.at(layer.weight.offset(place.col)));
    sum = 0;
    TORCHLASS_NO_UNROLL
    for (int k = 0; k < params.depth && !isnan(sum); ++k) {
      const auto* const chunk =
          reinterpret_cast<const Element*>(input + Steps::slot_of(k / Chunk::kElements));
      sum = fmaf(to_float(chunk[k % Chunk::kElements]),
                 layer.packing.value<Element>(row, 0, {place.col, k}), sum);
    }
    return sum;
  }

 private:
  using Decoder = warp::PairDecoder<Element>;

  struct Row {
    const Chunk* values;
    const uint16_t* scales;
    const uint32_t* zero_points;
    unsigned shift;
  };

  TORCHLASS_DEVICE Chunk decode(const Chunk& from, int part, typename Decoder::Group group) const {
    const uint32_t* const words = from.words + part * kBits / 4;
    Chunk decoded;
    TORCHLASS_UNROLL
    for (int i = 0; i < 4; ++i)
      decoded.words[i] = decoder_.template decode<kBits>(words[0], words[kBits / 8], i, group);
    return decoded;
  }

  // Past the end of K, where the input is zero, it repeats the last chunk.
  TORCHLASS_DEVICE void request() {
    const Packing& packing = params_.layers[0].packing;
    TORCHLASS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Row& row = rows_[i / 2];
      const unsigned k = smaller(depth_of(step_, i % 2), params_.depth - kValues);
      chunks_[i] = arch::load_once(row.values + k / kValues);
      scales_[i] = 0, words_[i] = packing.middle();
      arch::load_word_if(true, scales_[i], row.scales + (k >> packing.group_bits));
      arch::load_word_if(row.zero_points, words_[i], row.zero_points + (k >> packing.group_bits));
      shifts_[i / 2] = row.shift;
    }
    if (advance()) locate();
  }

  TORCHLASS_DEVICE void locate() {
    this->for_own_rows([&](int half, int index, unsigned col) {
      const NormedLayer& layer = params_.layers[index];
      const Packing& packing = layer.packing;
      const unsigned groups = packing.scales.stride.row, words = packing.zero_points.stride.row;
      rows_[half] = {pass::Pack<Element>::address(layer.weight, layer.weight.offset(col)),
                     static_cast<const uint16_t*>(packing.scales.data) + col * groups,
                     packing.zero_points.data + col / (32 / kBits) * words, col * kBits};
    });
  }

  Decoder decoder_;
  Row rows_[2];
  // What was asked for last: both chunks of the first row, and then of the second.
  Array<Chunk, 4> chunks_;
  uint32_t scales_[4], words_[4], shifts_[2];
};

}  // namespace torchlass::gemm
