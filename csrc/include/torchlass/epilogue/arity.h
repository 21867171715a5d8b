// A shorthand for an elementwise functor whose tensors need no types of their own. It derives from
// Arity, and its `specialise` hands `body` a function from Inputs to Outputs.
#pragma once

#include "torchlass/epilogue/functors.h"

namespace torchlass::epilogue {

template <int Accumulators, int RowVectors, int ColumnVectors, int Sources, int OutputCount>
struct Arity {
  static constexpr int kAccumulators = Accumulators, kRowVectors = RowVectors,
                       kColumnVectors = ColumnVectors, kSources = Sources, kOutputs = OutputCount;
  static constexpr bool kCheap = false;
  using Params = Scalars;
  using Outputs = Values<kOutputs>;

  struct Inputs {
    Values<kAccumulators> accumulator;
    Values<kRowVectors> row_vector;
    Values<kColumnVectors> column_vector;
    Values<kSources> source;
  };
};

template <class F>
struct ArityFunctor : Elementwise<ArityFunctor<F>> {
#pragma nv_exec_check_disable
  static TORCHLASS_HOST_DEVICE void choose(const Scalars& scalars, auto body) {
    F::specialise(scalars, body);
  }

#pragma nv_exec_check_disable
  static TORCHLASS_HOST_DEVICE typename F::Outputs element(auto function, auto... values) {
    const float all[] = {values...};
    typename F::Inputs in;
    int next = 0;
    const auto fill = [&](auto& field) {
      TORCHLASS_UNROLL
      for (int i = 0; i < field.kSize; ++i) field[i] = all[next++];
    };
    fill(in.accumulator), fill(in.row_vector), fill(in.column_vector), fill(in.source);
    return function(in);
  }
};

// Vectors have the operands' type, and sources the outputs'.
template <class F, class In, class Out>
class ArityOp {
  static constexpr int kVectors = F::kRowVectors + F::kColumnVectors;
  template <int kIndex>
  using LoadAt =
      std::conditional_t<(kIndex < F::kRowVectors), RowVector<In>,
                         std::conditional_t<(kIndex < kVectors), ColumnVector<In>, Source<Out>>>;

  template <int... kLoads, int... kStores>
  static Op<ArityFunctor<F>, List<LoadAt<kLoads>...>, List<std::enable_if_t<kStores >= 0, Out>...>,
            List<>, F::kAccumulators>
      make(std::integer_sequence<int, kLoads...>, std::integer_sequence<int, kStores...>);

 public:
  using Type = decltype(make(std::make_integer_sequence<int, kVectors + F::kSources>(),
                             std::make_integer_sequence<int, F::kOutputs>()));
};

}  // namespace torchlass::epilogue
