// An epilogue is typed loads, stores and reductions around a functor. Drivers own the memory.
//
// A functor is fp32 arithmetic on one fragment, with no pointers, lanes or barriers:
//   choose(scalars, body)  makes run-time choices, outside the driver's unrolled loop
//   apply(choice, place, sums..., loads...)  returns a fragment for each store, then each reduction
#pragma once

#include <climits>

#include "torchlass/arch/math.h"
#include "torchlass/core/list.h"
#include "torchlass/core/numeric.h"
#include "torchlass/epilogue/arguments.h"

namespace torchlass::epilogue {

// A load has a value for each element, for each column like a bias, or for each row. One that the
// caller leaves out reads as zero. Integers reach the functor as int, and the rest as float.
enum class Kind { kSource, kRowVector, kColumnVector };

template <class Element_, Kind kKind_>
struct Load {
  using Element = Element_;
  using Value = std::conditional_t<std::is_integral_v<Element>, int, float>;
  static constexpr Kind kKind = kKind_;
};
template <class Element>
using Source = Load<Element, Kind::kSource>;
template <class Element>
using RowVector = Load<Element, Kind::kRowVector>;
template <class Element>
using ColumnVector = Load<Element, Kind::kColumnVector>;

// Drivers carry every value in a float's register, an integer as its bits.
template <class Element>
TORCHLASS_HOST_DEVICE float to_word(Element x) {
  if constexpr (std::is_integral_v<Element>) {
    return bit_cast<float>(int(larger<int64_t>(smaller<int64_t>(x, INT_MAX), INT_MIN)));
  } else {
    return to_float(x);
  }
}

struct Sum {
  static constexpr float kIdentity = 0;
  static TORCHLASS_HOST_DEVICE float combine(float a, float b) { return a + b; }
};

struct Max {
  static constexpr float kIdentity = -INFINITY;
  static TORCHLASS_HOST_DEVICE float combine(float a, float b) { return arch::maximum(a, b); }
};

// A reduction has one float32 result for each row of the output, or for each column.
template <class Combine, bool kOfRows_>
struct Reduction : Combine {
  static constexpr bool kOfRows = kOfRows_;
};
template <class Combine>
using RowReduction = Reduction<Combine, true>;
template <class Combine>
using ColumnReduction = Reduction<Combine, false>;

// A thread's four values of a 16x8 block: two neighbours in a row, and the two that lie eight rows
// below. A swapped tile has the transpose. Kernels with no such blocks have other sizes.
template <int kSize, class Value = float>
using Fragment = Array<Value, kSize>;

// Where a fragment lies in the output. What lies past an edge may hold anything, and goes nowhere.
template <int kSize>
struct Place {
  int batch;
  Array<Coord, kSize> at;
};

// `Stores` lists element types. Two accumulators are the same element of two products.
template <class Functor_, class Loads_, class Stores_, class Reductions_ = List<>,
          int kAccumulators_ = 1>
struct Op {
  using Functor = Functor_;
  using Loads = Loads_;
  using Stores = Stores_;
  using Reductions = Reductions_;
  static constexpr int kAccumulators = kAccumulators_;

  template <int kSize>
  using Inputs = Array<Fragment<kSize>, kAccumulators + Loads::kSize>;
  template <int kSize>
  using Results = Array<Fragment<kSize>, Stores::kSize + Reductions::kSize>;

  // How many of the first `end` loads are of this kind.
  static TORCHLASS_HOST_DEVICE constexpr int count(Kind kind, int end = Loads::kSize) {
    int found = 0;
    Loads::for_each(
        [&]<class Load, int kIndex>() { found += kIndex < end && Load::kKind == kind; });
    return found;
  }

#pragma nv_exec_check_disable
  template <int kSize, class Choice, class... Done>
  static TORCHLASS_HOST_DEVICE Results<kSize> apply(const Choice& choice, const Place<kSize>& place,
                                                    const Inputs<kSize>& in, const Done&... done) {
    constexpr int kNext = sizeof...(Done);
    if constexpr (kNext == Inputs<kSize>::kSize) {
      return Functor::apply(choice, place, done...);
    } else if constexpr (kNext < kAccumulators) {
      return apply(choice, place, in, done..., in[kNext]);
    } else {
      using Value = typename Loads::template At<kNext - kAccumulators>::Value;
      Fragment<kSize, Value> values;
      TORCHLASS_UNROLL
      for (int i = 0; i < kSize; ++i) values[i] = bit_cast<Value>(in[kNext][i]);
      return apply(choice, place, in, done..., values);
    }
  }

  template <int kSize>
  static TORCHLASS_HOST_DEVICE Results<kSize> evaluate(const Scalars& scalars,
                                                       const Place<kSize>& place,
                                                       const Inputs<kSize>& in) {
    Results<kSize> results;
    Functor::choose(scalars, [&](const auto& choice) { results = apply(choice, place, in); });
    return results;
  }
};

// The arguments that an Op uses, in its own order.
template <class Op>
struct Tensors {
  Array<TensorRef<const void>, Op::Loads::kSize> loads;
  Array<TensorRef<void>, Op::Stores::kSize> stores;
  Array<float*, Op::Reductions::kSize> reductions;
  Scalars scalars;
  Coord extent;
  bool has_sources = false, has_vectors = false;

  Tensors() = default;
  explicit Tensors(const Arguments& args) : scalars(args.scalars), extent(args.extent) {
    Op::Loads::for_each([&]<class Load, int kIndex>() {
      constexpr int kOfKind = Op::count(Load::kKind, kIndex);
      loads[kIndex] = Load::kKind == Kind::kSource      ? args.sources[kOfKind]
                      : Load::kKind == Kind::kRowVector ? args.row_vectors[kOfKind]
                                                        : args.column_vectors[kOfKind];
      (Load::kKind == Kind::kSource ? has_sources : has_vectors) |= bool(loads[kIndex]);
    });
    for (int i = 0; i < stores.kSize; ++i) stores[i] = args.outputs[i];
    for (int i = 0; i < reductions.kSize; ++i) reductions[i] = args.reductions[i];
  }

  TORCHLASS_HOST_DEVICE bool contains(Coord at) const {
    return at.row < extent.row && at.col < extent.col;
  }
};

}  // namespace torchlass::epilogue
