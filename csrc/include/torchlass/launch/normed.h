// What a caller says of the layers that follow an RMSNorm, for the few rows of decoding.
#pragma once

#include "torchlass/epilogue/activations.h"
#include "torchlass/launch/rows.h"

namespace torchlass::gemm {

inline constexpr int kMaxNormedRows = 8;

// Its outputs are computed in pairs that lie `distance` apart, within runs of twice that.
struct NormedLayer {
  pass::Rows weight, bias, output;
  int pairs, distance;
  // If not zero, each pair is rotated, and this is the width of a head.
  int head_width;

  TORCHLASS_HOST_DEVICE int first_of(int pair) const { return pair + pair / distance * distance; }
};

// All but the angles are bfloat16. With `is_gated`, the layers are gate and up, each pair has one
// output of either, and the first layer's output gets their product.
struct NormedLayers {
  int rows, depth, count;
  pass::Rows input, norm_weight;
  float epsilon, weight_offset;
  Array<NormedLayer, 3> layers;
  // A row for each of the input's.
  pass::Rows cos, sin;
  bool is_gated;
  epilogue::Activation activation;

  // Where one half of a layer's pair comes from.
  struct Place {
    const NormedLayer& layer;
    int col;
  };

  TORCHLASS_HOST_DEVICE Place place(int index, int pair, int half) const {
    if (is_gated) return {layers[half], pair};
    return {layers[index], layers[index].first_of(pair) + half * layers[index].distance};
  }

  // Takes a pair's products with the normalised row, and writes what comes of them.
  TORCHLASS_HOST_DEVICE void finish(int index, int pair, int row, float first, float second) const {
    const Place a = place(index, pair, 0), b = place(index, pair, 1);
    first += a.layer.bias.element(a.col), second += b.layer.bias.element(b.col);
    const auto write = [&](int col, float value) {
      const pass::Rows& output = a.layer.output;
      static_cast<bfloat16*>(output.data)[output.offset(row) + col] =
          Numeric<bfloat16>::round(value);
    };
    if (is_gated) {
      return epilogue::with_activation(
          activation, [&](auto function) { write(pair, function(first).value * second); });
    }
    if (const int width = a.layer.head_width) {
      const int i = a.col % width, j = b.col % width;
      const int64_t c = cos.offset(row), s = sin.offset(row);
      write(a.col, first * cos.element(c + i) - second * sin.element(s + i));
      write(b.col, second * cos.element(c + j) + first * sin.element(s + j));
    } else {
      write(a.col, first), write(b.col, second);
    }
  }
};

}  // namespace torchlass::gemm
