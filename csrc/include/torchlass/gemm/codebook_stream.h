// Decoding's stream for weights in NF4 or FP4.
#pragma once

#include "torchlass/gemm/normed_weights.h"
#include "torchlass/pass/codebook_decoder.h"

namespace torchlass::gemm {

// They come a step ahead, straight into registers. A chunk has 32 values, and lies in one block.
template <class Element_>
class CodebookStream : public LaneSteps<4> {
  using Codebook = pass::Codebook;

 public:
  using Element = Element_;
  static constexpr int kRingBytes = 0;

  TORCHLASS_DEVICE CodebookStream(const NormedParams& params, Chunk*) : LaneSteps(params) {
    pass::Levels::fill(params.layers[0].codebook);
    locate();
  }

  TORCHLASS_DEVICE void prefetch() const {
    const int k = depth_of(threadIdx.x % 4, 0);
    if (k >= params_.depth) return;
    TORCHLASS_UNROLL
    for (const Row& row : rows_) arch::prefetch_l2(weight(row.layer).codes + (row.first + k) / 2);
  }

  TORCHLASS_DEVICE void start() { request(); }

  TORCHLASS_DEVICE void multiply(WarpSums<Element>& sums, const Chunk* input, int step) {
    Array<float, 4> scales;
    TORCHLASS_UNROLL
    for (int i = 0; i < 4; ++i) scales[i] = weight(layers_[i / 2]).scale(scales_[i]);
    const Array<Chunk, 4> chunks = chunks_;
    if (has_unit()) request();
    for_each_input(input, step, [&](Chunk values, int chunk, int part) {
      const auto decode = [&](int i) {
        return pass::rounded<Element>(pass::Levels::decode(chunks[i].words[part], scales[i]));
      };
      sums.multiply(values, decode(chunk), decode(2 + chunk));
    });
  }

  static TORCHLASS_DEVICE float mend(float sum, const auto&...) { return sum; }

 private:
  struct Row {
    int layer;
    int64_t first;
  };

  TORCHLASS_DEVICE const Codebook& weight(int layer) const {
    return params_.layers[layer].codebook;
  }

  // Past the end of K, where the input is zero, it repeats the last chunk.
  TORCHLASS_DEVICE void request() {
    TORCHLASS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto [layer, first] = rows_[i / 2];
      const int64_t index = first + smaller(depth_of(step_, i % 2), params_.depth - kValues);
      chunks_[i] = arch::load_once(reinterpret_cast<const Chunk*>(weight(layer).codes + index / 2));
      scales_[i] = weight(layer).stored_scale(index), layers_[i / 2] = layer;
    }
    if (advance()) locate();
  }

  TORCHLASS_DEVICE void locate() {
    for_own_rows([&](int half, int layer, unsigned col) {
      rows_[half] = {layer, weight(layer).first + int64_t{col} * params_.depth};
    });
  }

  Row rows_[2];
  // What was asked for last: both chunks of the first row, and then of the second.
  Array<Chunk, 4> chunks_;
  Codebook::StoredScale scales_[4];
  int layers_[2];
};

}  // namespace torchlass::gemm
