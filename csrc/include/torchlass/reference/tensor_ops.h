// Fill, copy and compare on the host, one element at a time.
#pragma once

#include "torchlass/core/numeric.h"
#include "torchlass/core/tensor_ref.h"

namespace torchlass::reference {

template <class Body>
void for_each_coord(int batches, Coord extent, Body body) {
  for (int batch = 0; batch < batches; ++batch) {
    for (int row = 0; row < extent.row; ++row) {
      for (int col = 0; col < extent.col; ++col) body(batch, Coord{row, col});
    }
  }
}

// `value(batch, coord)` gives each element as a float.
template <class Element, class Value>
void tensor_fill(const TensorView<Element>& view, Value value) {
  for_each_coord(view.batches, view.extent, [&](int batch, Coord at) {
    view.at(batch, at) = Numeric<Element>::round(value(batch, at));
  });
}

template <class To>
struct ConvertThroughFloat {
  template <class From>
  To operator()(From x) const {
    return Numeric<To>::round(to_float(x));
  }
};

// Copies the coordinates that lie inside both views, which may differ in type, layout and extent.
template <class To, class From, class Convert = ConvertThroughFloat<To>>
void tensor_copy(const TensorView<To>& to, const TensorView<From>& from, Convert convert = {}) {
  const Coord extent{smaller(to.extent.row, from.extent.row),
                     smaller(to.extent.col, from.extent.col)};
  for_each_coord(smaller(to.batches, from.batches), extent,
                 [&](int batch, Coord at) { to.at(batch, at) = convert(from.at(batch, at)); });
}

// Whether two views have the same extent and values. NaN equals NaN, so poison can be compared.
template <class Left, class Right>
bool tensor_equals(const TensorView<Left>& left, const TensorView<Right>& right) {
  if (left.extent != right.extent || left.batches != right.batches) return false;
  bool equal = true;
  for_each_coord(left.batches, left.extent, [&](int batch, Coord at) {
    const float x = to_float(left.at(batch, at)), y = to_float(right.at(batch, at));
    equal &= x == y || (x != x && y != y);
  });
  return equal;
}

}  // namespace torchlass::reference
