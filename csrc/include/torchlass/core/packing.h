// A weight of few bits, as the compressed-tensors library stores it.
#pragma once

#include "torchlass/core/float8.h"
#include "torchlass/core/tensor_ref.h"

namespace torchlass {

// A row's values lie in its bytes in turn, the low half of a byte first. Integers are unsigned.
// A value stands for (value - zero point) * scale, rounded to the scales' type.
struct Packing {
  enum Format { kInt4, kInt8, kE4m3 } format;
  // Values in a row. A scale serves 2**group_bits of them.
  int depth = 0, group_bits;
  // As [row, group], contiguous.
  TensorRef<const void> scales;
  // Likewise, but a word holds those of several rows. Without them, it is the middle of the range.
  TensorRef<const uint32_t> zero_points;

  TORCHLASS_HOST_DEVICE int bits() const { return format == kInt4 ? 4 : 8; }

  // A word of zero points that stands in for those that are left out.
  TORCHLASS_HOST_DEVICE uint32_t middle() const {
    return format == kInt4 ? 0x88888888 : format == kInt8 ? 0x80808080 : 0;
  }

  // Extracts a value, given its column, or a zero point, given its row, from the word that holds
  // it.
  TORCHLASS_HOST_DEVICE uint32_t field(uint32_t word, int index) const {
    return word >> (index * bits() & 31) & ((1 << bits()) - 1);
  }

  // One batch's packing. Zero points that are left out have no strides, and so stay null.
  TORCHLASS_HOST_DEVICE Packing of_batch(int batch) const {
    Packing one = *this;
    one.scales.data = scales.as<const uint16_t>().pointer(batch, {});
    one.zero_points.data = zero_points.pointer(batch, {});
    return one;
  }

  // Returns a function that decodes the values of the group that `at` lies in.
  template <class Element>
  TORCHLASS_HOST_DEVICE auto decoder(int batch, Coord at) const {
    const int group = at.col >> group_bits;
    const float scale = to_float(*scales.as<const Element>().pointer(batch, {at.row, group}));
    const uint32_t word =
        zero_points ? *zero_points.pointer(batch, {at.row * bits() / 32, group}) : middle();
    return [=, is_float = format == kE4m3, zero = int(field(word, at.row))](uint32_t value) {
      const float plain = is_float ? Numeric<e4m3>::widen({uint8_t(value)}) : int(value) - zero;
      return Numeric<Element>::round(plain * scale);
    };
  }

  // One value, given the bytes of its row.
  template <class Element>
  TORCHLASS_HOST_DEVICE float value(const uint8_t* row, int batch, Coord at) const {
    const uint32_t bytes = row[at.col >> (format == kInt4)] * 0x01010101u;
    return to_float(decoder<Element>(batch, at)(field(bytes, at.col % 2)));
  }
};

}  // namespace torchlass
