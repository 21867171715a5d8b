// What a caller says of the layers that follow an RMSNorm, for the few rows of decoding.
#pragma once

#include "torchlass/core/divisor.h"
#include "torchlass/core/packing.h"
#include "torchlass/epilogue/activations.h"
#include "torchlass/launch/codebook.h"

namespace torchlass::gemm {

inline constexpr int kMaxNormedRows = 8;

// Its outputs are computed in pairs that lie `distance` apart, within runs of twice that.
struct NormedLayer {
  // A packed weight's stride is in units of 16 bits too.
  pass::Rows weight, bias, output;
  int pairs, distance = 1;
  // If not zero, each pair is rotated, and this is the width of a head.
  int head_width;
  // It has a depth if the weight is packed. The layers agree in format and groups.
  Packing packing;
  // It has codes if the weight is in NF4 or FP4. The layers agree in their table.
  pass::Codebook codebook;
  Divisor by_distance{distance};
};

// All but the angles have the input's type, which is bfloat16 unless the weights have few bits.
// With `is_gated`, the layers are gate and up, each pair has one output of either, and the first
// layer's output gets their product.
struct NormedLayers {
  int rows, depth, count;
  // The residual is for one plain layer.
  pass::Rows input, norm_weight, residual;
  bool has_norm;
  float epsilon, weight_offset;
  Array<NormedLayer, 3> layers;
  // A row for each of the input's.
  pass::Rows cos, sin;
  bool is_gated;
  epilogue::Activation activation;

  // Where the halves of a layer's pair come from.
  struct Place {
    int layer, col;
  };
  using Places = Array<Place, 2>;

  TORCHLASS_HOST_DEVICE Places places(int index, int pair) const {
    if (is_gated) return {{{0, pair}, {1, pair}}};
    const int first = 2 * pair - layers[index].by_distance.divide(pair).remainder;
    return {{{index, first}, {index, first + layers[index].distance}}};
  }

  // Takes a pair's products with the normalised row, and writes what comes of them.
  TORCHLASS_HOST_DEVICE void finish(int index, int pair, int row, float first, float second) const {
    const auto [a, b] = places(index, pair).items;
    first += layers[a.layer].bias.element(a.col), second += layers[b.layer].bias.element(b.col);
    const auto write = [&](int col, float value) {
      const pass::Rows& output = layers[index].output;
      const uint32_t bits = output.type == pass::Type::kBFloat16 ? Numeric<bfloat16>::pack(value, 0)
                                                                 : Numeric<float16>::pack(value, 0);
      static_cast<uint16_t*>(output.data)[output.offset(row) + col] = bits;
    };
    if (is_gated) {
      return epilogue::with_activation(
          activation, [&](auto function) { write(pair, function(first).value * second); });
    }
    if (const int width = layers[a.layer].head_width) {
      const int i = a.col % width, j = b.col % width;
      const int64_t c = cos.offset(row), s = sin.offset(row);
      write(a.col, first * cos.element(c + i) - second * sin.element(s + i));
      write(b.col, second * cos.element(c + j) + first * sin.element(s + j));
    } else {
      const int64_t start = residual.offset(row);
      first += residual.element(start + a.col), second += residual.element(start + b.col);
      write(a.col, first), write(b.col, second);
    }
  }
};

}  // namespace torchlass::gemm
