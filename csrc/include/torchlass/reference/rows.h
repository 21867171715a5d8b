// What the norms and rotations must compute, a row at a time and in double.
#pragma once

#include <cmath>
#include <valarray>

#include "torchlass/launch/rows.h"

namespace torchlass::reference {

using Row = std::valarray<double>;

// Zeros, for a tensor that is left out.
inline Row read_row(const pass::Rows& rows, int width, auto... index) {
  Row values(width);
  if (!rows) return values;
  rows.with_elements(rows.offset(index...), [&](const auto* data) {
    for (int i = 0; i < width; ++i) values[i] = to_float(data[i]);
  });
  return values;
}

inline void write_row(const Row& values, const pass::Rows& rows, auto... index) {
  if (!rows) return;
  rows.with_elements(rows.offset(index...), [&]<class Element>(Element* data) {
    for (size_t i = 0; i < values.size(); ++i) data[i] = Numeric<Element>::round(values[i]);
  });
}

inline double mean_of(const Row& row) { return row.sum() / row.size(); }

inline double inverse_rms(const Row& row, double epsilon) {
  return 1 / std::sqrt(mean_of(row * row) + epsilon);
}

inline Row factors_of(const pass::Rows& weight, int width, double offset) {
  return read_row(weight, width, 0) + (weight ? offset : 1);
}

inline void normalize(const pass::Norm& norm) {
  const Row factors = factors_of(norm.weight, norm.width, norm.weight_offset);
  const Row bias = read_row(norm.bias, norm.width, 0);
  for (int row = 0; row < norm.rows; ++row) {
    const Row x = read_row(norm.input, norm.width, row);
    const double mean = norm.centers ? mean_of(x) : 0, scale = inverse_rms(x - mean, norm.epsilon);
    if (norm.statistics) norm.statistics[row] = {float(mean), float(scale)};
    write_row((x - mean) * scale * factors + bias + read_row(norm.addend, norm.width, row),
              norm.output, row);
  }
}

inline void normalize_backward(const pass::NormGradient& params) {
  const pass::Norm& norm = params.norm;
  const Row factors = factors_of(norm.weight, norm.width, norm.weight_offset);
  Row of_weight(norm.width), of_bias(norm.width);
  for (int row = 0; row < norm.rows; ++row) {
    const double mean = norm.statistics[row].mean, scale = norm.statistics[row].inverse_deviation;
    const Row normal = (read_row(norm.input, norm.width, row) - mean) * scale;
    const Row dy = read_row(params.gradient, norm.width, row), weighted = dy * factors;
    of_weight += dy * normal, of_bias += dy;
    write_row(normal * factors + read_row(norm.bias, norm.width, 0), params.result, row);
    const double level = norm.centers ? mean_of(weighted) : 0, tilt = mean_of(weighted * normal);
    write_row(scale * (weighted - level - tilt * normal) + read_row(norm.addend, norm.width, row),
              norm.output, row);
  }
  write_row(of_weight, params.of_weight, 0), write_row(of_bias, params.of_bias, 0);
}

// One head's rotation, or its transpose.
inline Row rotated(const pass::Rotation& rotation, const Row& x, int batch, int position,
                   bool transposed) {
  const Row cos = read_row(rotation.cos, rotation.rotated, batch, position);
  const Row sin = read_row(rotation.sin, rotation.rotated, batch, position);
  Row y = x;
  for (int i = 0; i < rotation.rotated; ++i) {
    const int partner = rotation.partner_of(i);
    const double turn = (i < partner ? -1 : 1) * (transposed ? -sin[partner] : sin[i]);
    y[i] = x[i] * cos[i] + x[partner] * turn;
  }
  return y;
}

inline void rotate(const pass::Rotation& rotation, bool backward) {
  const int width = rotation.width;
  for (const pass::Heads& heads : rotation.heads.items) {
    const Row factors = factors_of(heads.weight, width, rotation.weight_offset);
    Row of_weight(width);
    const auto run = [&](int batch, int head, int position) -> Row {
      const Row x = read_row(heads.input, width, batch, head, position);
      const double scale = heads.weight ? inverse_rms(x, rotation.epsilon) : 1;
      const Row normal = x * scale;
      if (!backward) return rotated(rotation, normal * factors, batch, position, false);
      const Row dy = read_row(heads.gradient, width, batch, head, position);
      const Row unturned = rotated(rotation, dy, batch, position, true);
      if (!heads.weight) return unturned;
      of_weight += unturned * normal;
      return scale * (unturned * factors - mean_of(unturned * factors * normal) * normal);
    };
    for (int64_t token = 0; token < int64_t{rotation.batches} * rotation.positions; ++token) {
      const int batch = token / rotation.positions, position = token % rotation.positions;
      for (int head = 0; head < heads.count; ++head)
        write_row(run(batch, head, position), heads.output, batch, head, position);
    }
    write_row(of_weight, heads.of_weight, 0);
  }
}

}  // namespace torchlass::reference
