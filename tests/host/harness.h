// Shared by the host tests, which walk the device templates one lane at a time.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "torchlass/reference/tensor_ops.h"

#define CHECK(...)                                                                              \
  do {                                                                                          \
    if (!(__VA_ARGS__)) {                                                                       \
      std::printf("%s:%d: %s\nin %s\n", __FILE__, __LINE__, #__VA_ARGS__, __PRETTY_FUNCTION__); \
      std::exit(1);                                                                             \
    }                                                                                           \
  } while (false)

namespace torchlass::test {

// Small integers that differ between neighbours in every direction.
inline float pattern(int batch, Coord at) {
  return (batch * 101 + at.row * 37 + at.col * 11) % 251 - 125;
}

// Matrices in the middle of NaNs. Rows are aligned unless `offset` or `pad` say otherwise.
template <class Element>
struct Matrix {
  std::vector<Element> storage;
  TensorView<Element> view;

  Matrix(int batches, Coord extent, int offset = 0, int pad = 0) {
    const int64_t pitch = round_up(extent.col, 8) + 32 + pad, plane = pitch * (extent.row + 2);
    storage.assign(batches * plane + 64, Numeric<Element>::round(NAN));
    view = {{storage.data() + pitch + 16 + offset, {plane, pitch, 1}}, extent, batches};
  }
  Matrix(const Matrix&) = delete;

  TensorView<const Element> input() const { return view.template as<const Element>(); }

  // Compares the surrounding NaNs too.
  bool same_storage(const Matrix& other) const {
    const auto whole = [](const Matrix& m) {
      return TensorView<const Element>{{m.storage.data(), {0, 0, 1}}, {1, int(m.storage.size())}};
    };
    return reference::tensor_equals(whole(*this), whole(other));
  }
};

template <class Layout, class Element>
Element& element_of(char* tile, Coord at) {
  return *reinterpret_cast<Element*>(tile + Layout::offset(at));
}

// ldmatrix and stmatrix as the PTX manual defines them: the byte offset of half `half` of the
// register that `lane` holds for `matrix`, given the row that each lane names.
template <class RowOffset>
int matrix_element_offset(RowOffset row_offset, bool transposed, int lane, int matrix, int half) {
  const Coord at = Coord{lane / 4, lane % 4 * 2 + half}.transposed_if(transposed);
  return row_offset(8 * matrix + at.row) + 2 * at.col;
}

// Whether each matrix's eight rows fall in eight different groups of banks.
template <class RowOffset>
bool is_conflict_free(RowOffset row_offset) {
  for (int first = 0; first < kWarpSize; first += 8) {
    int groups = 0;
    for (int lane = first; lane < first + 8; ++lane) groups |= 1 << (row_offset(lane) / 16 % 8);
    if (groups != 0xff) return false;
  }
  return true;
}

}  // namespace torchlass::test
