// What a caller says to the pass that writes a packed weight out in 16 bits.
#pragma once

#include "torchlass/core/chunk.h"
#include "torchlass/core/packing.h"

namespace torchlass::pass {

struct Unpacked {
  // Rows of bytes, in whole words.
  TensorView<const uint32_t> words;
  Packing packing;
  // Contiguous, with rows of whole chunks.
  Chunk* output;

  TORCHLASS_HOST_DEVICE int chunks_per_row() const {
    return ceil_div(packing.depth, Chunk::kElements);
  }

  // `row` counts through the batches.
  template <class Element>
  TORCHLASS_HOST_DEVICE void write(int row, int chunk) const {
    const int batch = row / words.extent.row;
    const Coord at{row % words.extent.row, chunk * Chunk::kElements};
    const auto decode = packing.decoder<Element>(batch, at);
    const int first = chunk * packing.bits() / 4;
    const uint32_t low = words.at(batch, {at.row, first}),
                   high = words.at(
                       batch, {at.row, smaller(first + packing.bits() / 8, words.extent.col - 1)});
    Array<Element, Chunk::kElements> values;
    TORCHLASS_UNROLL
    for (int i = 0; i < values.kSize; ++i) values[i] = decode(packing.field(i < 4 ? low : high, i));
    output[int64_t{row} * chunks_per_row() + chunk] = bit_cast<Chunk>(values);
  }
};

}  // namespace torchlass::pass
