// Checks the tensors of a packed weight, and lowers them. See Packing.
#pragma once

#include <ATen/ops/constant_pad_nd.h>

#include <bit>

#include "gemm_call.h"
#include "primitives.h"

namespace torchlass::binding {

// `values` are int32 words or e4m3, as [..., rows, columns].
struct PackedTensors {
  at::Tensor values, scales, zero_points;
  int64_t bits, depth;

  void check() const {
    const bool is_float = values.scalar_type() == at::kFloat8_e4m3fn;
    TORCH_CHECK(
        is_float ? bits == 8 && !zero_points.defined()
                 : values.scalar_type() == at::kInt && (bits == 4 || bits == 8),
        "torchlass: a packed weight has 4 or 8 bits in int32 words, or is float8_e4m3fn, but "
        "this has ",
        bits, " in ", values.scalar_type());
    TORCH_CHECK(is_sixteen_bits(scales.scalar_type()),
                "torchlass: a packed weight's scales must have 16 bits, but are ",
                scales.scalar_type());
    TORCH_CHECK((values.dim() == 2 || values.dim() == 3) && depth > 0,
                "torchlass: a packed weight must be a matrix or a batch of them, and not empty");
    const c10::SymInt groups = scales.dim() ? scales.sym_size(-1) : 0;
    const auto expect = [&](const char* name, const at::Tensor& tensor, c10::SymInt rows,
                            c10::SymInt cols) {
      c10::SymDimVector sizes(values.sym_sizes());
      sizes.end()[-2] = rows, sizes.back() = cols;
      check_same_device(name, tensor, values);
      TORCH_CHECK(tensor.sym_sizes() == c10::SymIntArrayRef(sizes), "torchlass: a packed weight's ",
                  name, " must have shape ", c10::SymIntArrayRef(sizes), ", but have ",
                  tensor.sym_sizes());
    };
    const c10::SymInt rows = values.sym_size(-2);
    expect("values", values, rows, is_float ? depth : ceil_div<int64_t>(depth * bits, 32));
    expect("scales", scales, rows, groups);
    TORCH_CHECK(
        groups == 1 || groups * 32 == depth || groups * 64 == depth || groups * 128 == depth,
        "torchlass: a group has 32, 64 or 128 values or a whole row, but ", depth, " values have ",
        groups, " scales");
    if (!zero_points.defined()) return;
    check_dtype("the zero points", zero_points, at::kInt);
    expect("zero points", zero_points, (rows * bits + 31) / 32, groups);
  }

  // Makes the copies that a kernel needs. The values become bytes, in rows that start on 16.
  Packing lower() {
    const Packing::Format format = bits == 4                          ? Packing::kInt4
                                   : values.scalar_type() == at::kInt ? Packing::kInt8
                                                                      : Packing::kE4m3;
    values = (values.stride(-1) == 1 ? values : values.contiguous()).view(at::kByte);
    if (!is_aligned({matrix_view(values)}, 1) || values.size(-1) % 4)
      values = at::constant_pad_nd(values, {0, -values.size(-1) & 15}).contiguous();
    const auto lower = [](at::Tensor& tensor) {
      if (!tensor.defined()) return TensorRef<const void>{};
      tensor = tensor.contiguous();
      checked_extent(tensor.size(-2) * tensor.size(-1));
      TensorRef<const void> ref = matrix_view(tensor).ref;
      ref.stride.row = tensor.size(-1), ref.stride.col = 1;
      return ref;
    };
    const int64_t groups = scales.size(-1);
    return {format, checked_extent(depth),
            groups == 1 ? 30 : std::countr_zero(uint64_t(depth / groups)), lower(scales),
            lower(zero_points).as<const uint32_t>()};
  }
};

// The weights of one launch. Each has `dims` dimensions.
inline c10::SmallVector<PackedTensors, 3> packed_weights(
    const at::Tensor& input, at::TensorList values, at::TensorList scales,
    const c10::List<OptionalTensor>& zero_points, int64_t bits, int dims) {
  TORCH_CHECK(
      input.dim() > 0 && scales.size() == values.size() && zero_points.size() == values.size(),
      "torchlass: the input needs a dimension, and each packed weight its scales and a place for "
      "zero points");
  const int64_t depth = input.sym_size(-1).guard_int(__FILE__, __LINE__);
  c10::SmallVector<PackedTensors, 3> weights;
  for (size_t i = 0; i < values.size(); ++i) {
    weights.emplace_back(values[i], scales[i], or_undefined(zero_points[i]), bits, depth).check();
    check_like_input("a weight's scales", scales[i], input);
    TORCH_CHECK(values[i].dim() == dims && values[i].dtype() == values[0].dtype() &&
                    scales[i].sym_size(-1) == scales[0].sym_size(-1),
                "torchlass: weights in one launch need the same format and groups");
  }
  return weights;
}

}  // namespace torchlass::binding
