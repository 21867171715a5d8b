// The contract between output functors and the drivers that feed them.
//
// A functor is fp32 arithmetic on one element, with no pointers, lanes or barriers. It derives from
// Arity, and its `specialise` hands the driver a function from Inputs to outputs. Run-time choices,
// such as the activation, are made there, outside the driver's unrolled loop.
#pragma once

#include "torchlass/core/array.h"
#include "torchlass/core/numeric.h"
#include "torchlass/core/tensor_ref.h"
#include "torchlass/epilogue/activations.h"

namespace torchlass::epilogue {

inline constexpr int kMaxTensors = 3, kMaxColumnVectors = 2, kMaxUserScalars = 8;

struct Scalars {
  float alpha = 1, beta = 0;
  Activation activation = Activation::kRelu;
  Array<float, kMaxUserScalars> user{};
};

template <int Accumulators, int RowVectors, int ColumnVectors, int Sources, int OutputCount>
struct Arity {
  // Two accumulators are the same element of two products, such as gate and up.
  static constexpr int kAccumulators = Accumulators;
  // One value for each column of the output, like a bias; and one for each row.
  static constexpr int kRowVectors = RowVectors, kColumnVectors = ColumnVectors;
  // One value for each element.
  static constexpr int kSources = Sources, kOutputs = OutputCount;
  // Whether it is short enough to be unrolled once for each combination of inputs.
  static constexpr bool kCheap = false;

  using Params = Scalars;
  using Outputs = Array<float, kOutputs>;

  // An input that the caller left out reads as zero.
  struct Inputs {
    Array<float, kAccumulators> accumulator{};
    Array<float, kRowVectors> row_vector{};
    Array<float, kColumnVectors> column_vector{};
    Array<float, kSources> source{};
  };
};

template <class OutputOp>
TORCHLASS_HOST_DEVICE auto evaluate(const typename OutputOp::Params& params,
                                    const typename OutputOp::Inputs& in) {
  typename OutputOp::Outputs out;
  OutputOp::specialise(params, [&](auto function) { out = function(in); });
  return out;
}

// An epilogue's operands, before their types are known. Outputs have contiguous rows, and all but
// the first may be left out. Vectors have the GEMM operands' type, and sources have the outputs'.
struct Arguments {
  Coord extent;
  int batches = 1;
  Array<TensorRef<void>, kMaxTensors> outputs;
  Array<TensorRef<const void>, kMaxTensors> sources, row_vectors;
  Array<TensorRef<const void>, kMaxColumnVectors> column_vectors;
  Scalars scalars;
  bool float_output = false;

  template <class Element, class Untyped>
  TensorView<Element> view(const TensorRef<Untyped>& ref) const {
    return {ref.template as<Element>(), extent, batches};
  }

  bool has_inputs() const {
    const auto any = [](const auto& refs) {
      for (const auto& ref : refs.items) {
        if (ref) return true;
      }
      return false;
    };
    return any(sources) || any(row_vectors) || any(column_vectors);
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
