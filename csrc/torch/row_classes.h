// A large output whose rows start off 16 bytes, such as an odd vocabulary's logits.
//
// TMA cannot store such rows. But every eighth is off by as much, so each class of rows is a GEMM
// with aligned rows if it skips a few columns.
#pragma once

#include <numeric>

#include "gemm_call.h"

namespace torchlass::binding {

using Parts = std::vector<gemm::Arguments>;

// For the `linear` family without a source. It takes every `row_step`-th row from `origin` on, and
// each batch's origin lies `step` further.
inline gemm::Arguments part_of(gemm::Arguments args, Coord origin, Coord extent, int row_step,
                               int batches, Coord step) {
  const auto move = [&]<class Element>(TensorRef<Element>& ref, Coord from, Coord by, int skip) {
    using Bits = std::conditional_t<std::is_const_v<Element>, const uint16_t, uint16_t>;
    const Strides stride = ref.stride;
    const int64_t batch = batches > 1 ? by.row * stride.row + by.col * stride.col : 0;
    if (ref)
      ref = {ref.template as<Bits>().pointer(0, from), {batch, skip * stride.row, stride.col}};
  };
  epilogue::Arguments& io = args.epilogue;
  move(args.a.view.ref, {origin.row, 0}, {step.row, 0}, row_step);
  move(args.b.view.ref, {origin.col, 0}, {step.col, 0}, 1);
  move(io.row_vectors[0], origin, step, row_step);
  move(io.outputs[0], origin, step, row_step);
  io.extent = extent, args.a.view.extent.row = extent.row, args.b.view.extent.row = extent.col;
  io.batches = args.a.view.batches = args.b.view.batches = batches;
  return args;
}

// The GEMMs that make up this one, or none if it is better off whole.
inline Parts by_row_classes(const GemmCall& call, const gemm::Arguments& whole) {
  // A class must have enough rows to make up for reading B anew.
  constexpr int kFewestRows = 384, kFewestCols = 16384;
  // A longer main loop hides slow stores.
  constexpr int kLongestK = 1536;
  const epilogue::Arguments& io = whole.epilogue;
  const auto [m, n] = io.extent;
  if (n % 8 == 0 || n < kFewestCols || call.family->name != "linear" || !call.config.text.empty())
    return {};
  const int classes = 8 / std::gcd(n, 8), rows = m / classes;
  const int taken = classes * rows;
  const bool pays = rows >= kFewestRows && whole.depth() > 0 && whole.depth() <= kLongestK &&
                    runtime::has_hopper_kernels(call.a.get_device());
  const bool is_plain = !io.float_output && !io.sources[0] && !whole.sums.destination &&
                        io.batches == 1 && io.outputs[0].stride.row == n &&
                        reinterpret_cast<uintptr_t>(io.outputs[0].data) % 16 == 0;
  const auto can_shift = [](const gemm::Operand& operand) {
    return operand.major == Major::kK && is_aligned(operand, sizeof(uint16_t));
  };
  if (!pays || !is_plain || !can_shift(whole.a) || !can_shift(whole.b)) return {};

  Parts parts;
  const auto add = [&](Coord extent, int count, Coord step, int row_step) {
    // A launch's batches share their bias.
    const int together = io.row_vectors[0] ? 1 : count;
    for (int i = 0; i < count; i += together)
      parts.push_back(
          part_of(whole, {i * step.row, i * step.col}, extent, row_step, together, step));
  };
  // Class i starts at column i * shift. What that leaves out at either end fits in an edge.
  const int shift = 8 - n % 8, width = (n - (classes - 1) * shift) / 8 * 8;
  add({rows, width}, classes, {1, shift}, classes);
  add({taken, n - width}, 2, {0, width}, 1);
  if (taken < m) parts.push_back(part_of(whole, {taken, 0}, {m - taken, n}, 1, 1, {}));
  return parts;
}

}  // namespace torchlass::binding
