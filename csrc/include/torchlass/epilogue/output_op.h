// The contract between output functors and the drivers that feed them.
//
// A functor is fp32 arithmetic on one element, with no pointers, lanes or barriers. It states how
// many vectors (one value per output column), sources and outputs (one value per element) it has,
// and whether it is cheap enough to be unrolled over a whole tile.
#pragma once

#include <cmath>

#include "torchlass/core/array.h"
#include "torchlass/core/numeric.h"
#include "torchlass/core/tensor_ref.h"

namespace torchlass::epilogue {

// What a functor sees of one element. An input that the caller left out reads as zero.
template <class OutputOp>
struct Inputs {
  float accumulator = 0;
  Array<float, OutputOp::kVectors> vector{};
  Array<float, OutputOp::kSources> source{};
};

struct Scalars {
  float alpha = 1, beta = 0;
};

// An epilogue's operands, before their types are known. Outputs have contiguous rows. Vectors have
// the GEMM operands' type, and sources have the outputs'.
struct Arguments {
  Coord extent;
  int batches = 1;
  Array<TensorRef<void>, 1> outputs;
  Array<TensorRef<const void>, 1> sources;
  Array<TensorRef<const void>, 1> vectors;
  Scalars scalars;
  bool float_output = false;

  template <class Element, class Untyped>
  TensorView<Element> view(const TensorRef<Untyped>& ref) const {
    return {ref.template as<Element>(), extent, batches};
  }

  template <class OutputOp>
  bool has_inputs() const {
    bool any = false;
    for (int i = 0; i < OutputOp::kSources; ++i) any |= bool(sources[i]);
    for (int i = 0; i < OutputOp::kVectors; ++i) any |= bool(vectors[i]);
    return any;
  }
};

// alpha * accumulator + bias + beta * source
struct LinearCombination {
  static constexpr int kVectors = 1, kSources = 1, kOutputs = 1;
  static constexpr bool kCheap = true;
  using Params = Scalars;

  Params params;

  TORCHLASS_HOST_DEVICE Array<float, 1> operator()(const Inputs<LinearCombination>& in) const {
    return {fmaf(params.alpha, in.accumulator, fmaf(params.beta, in.source[0], in.vector[0]))};
  }
};

// The one rounding between a functor's result and memory.
template <class Element_>
struct RoundToNearest {
  using Element = Element_;
  struct Params {};

  Params params;

  TORCHLASS_HOST_DEVICE Element operator()(float x) const { return Numeric<Element>::round(x); }
  TORCHLASS_HOST_DEVICE auto operator()(float low, float high) const {
    return Numeric<Element>::pack(low, high);
  }
};

}  // namespace torchlass::epilogue
