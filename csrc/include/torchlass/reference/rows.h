// What the norms, residuals and rotations must compute, a row at a time and in double.
#pragma once

#include <cmath>
#include <utility>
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

inline Row factors_of(const pass::Rows& weight, int width, double offset, int sample = 0) {
  return read_row(weight, width, sample) + (weight ? offset : 1);
}

// The summand's factor, where dropout has kept an element.
inline Row kept_factors(const pass::Summand& summand, int width, int64_t row) {
  Row factors(summand.factor, width);
  for (int i = 0; summand.mask && i < width; ++i) factors[i] *= summand.mask[row * width + i];
  return factors;
}

// The gate's activation, which is one if there is no gate, and that function's slope.
inline std::pair<Row, Row> activated(const pass::NormGate& gate, int width, int row) {
  Row values(1, width), slopes = read_row(gate.values, width, row);
  epilogue::with_activation(gate.activation, [&](auto activation) {
    for (int i = 0; gate.values && i < width; ++i) {
      const epilogue::Activated found = activation(slopes[i], 1);
      values[i] = found.value, slopes[i] = found.gradient;
    }
  });
  return {values, slopes};
}

inline void normalize(const pass::Norm& norm, const pass::Summand& summand = {},
                      const pass::NormGate& gate = {}) {
  const int width = norm.width;
  for (int row = 0; row < norm.rows; ++row) {
    const int sample = row / (norm.rows / norm.samples);
    const Row x = read_row(norm.input, width, row) +
                  read_row(summand.branch, width, row) * double{summand.factor};
    write_row(x, summand.sum, row);
    const double mean = norm.centers ? mean_of(x) : 0, scale = inverse_rms(x - mean, norm.epsilon);
    if (norm.statistics) norm.statistics[row] = {float(mean), float(scale)};
    const Row y = (x - mean) * scale * factors_of(norm.weight, width, norm.weight_offset, sample) +
                  read_row(norm.bias, width, sample) + read_row(norm.addend, width, row);
    write_row(y * activated(gate, width, row).first, norm.output, row);
  }
}

inline void normalize_backward(const pass::NormGradient& params, const pass::Summand& summand = {},
                               const pass::NormGate& gate = {}) {
  const pass::Norm& norm = params.norm;
  const int width = norm.width, sample_rows = norm.rows / norm.samples;
  for (int sample = 0; sample < norm.samples; ++sample) {
    const Row factors = factors_of(norm.weight, width, norm.weight_offset, sample);
    Row of_weight(width), of_bias(width);
    for (int row = sample * sample_rows; row < (sample + 1) * sample_rows; ++row) {
      const double mean = norm.statistics[row].mean, scale = norm.statistics[row].inverse_deviation;
      const Row normal = (read_row(norm.input, width, row) - mean) * scale;
      const Row result = normal * factors + read_row(norm.bias, width, sample);
      const auto [gates, slopes] = activated(gate, width, row);
      const Row given = read_row(params.gradient, width, row), dy = given * gates;
      const Row weighted = dy * factors;
      of_weight += dy * normal, of_bias += dy;
      write_row(result, params.result, row),
          write_row(given * result * slopes, gate.of_values, row);
      const double level = norm.centers ? mean_of(weighted) : 0, tilt = mean_of(weighted * normal);
      const Row dx = scale * (weighted - level - tilt * normal) + read_row(norm.addend, width, row);
      write_row(dx, norm.output, row);
      write_row(dx * kept_factors(summand, width, row), summand.of_branch, row);
    }
    write_row(of_weight, params.of_weight, sample), write_row(of_bias, params.of_bias, sample);
  }
}

// Forward if there is a sum to write, and otherwise backward.
inline void add_residual(const pass::Residual& residual) {
  const pass::Summand& summand = residual.summand;
  const int width = residual.width, sample_rows = residual.rows / residual.samples;
  for (int sample = 0; sample < residual.samples; ++sample) {
    const Row scale = factors_of(residual.scale, width, 0, sample);
    Row of_scale(width);
    for (int row = sample * sample_rows; row < (sample + 1) * sample_rows; ++row) {
      const Row branch = read_row(summand.branch, width, row),
                kept = kept_factors(summand, width, row);
      write_row(read_row(residual.stream, width, row) + branch * kept * scale, summand.sum, row);
      const Row dy = read_row(residual.gradient, width, row) * kept;
      write_row(dy * scale, summand.of_branch, row);
      of_scale += dy * branch;
    }
    write_row(of_scale, residual.of_scale, sample);
  }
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
