#pragma once

#include "torchlass/core/driver.h"
#include "torchlass/core/numeric.h"
#include "torchlass/core/tensor_ref.h"

namespace torchlass::tile {

inline auto tensor_map_encoder() {
  static const auto encoder =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  return encoder;
}

// TMA rounds as it loads TF32, and moves anything else as bits.
template <class Element>
constexpr CUtensorMapDataType tensor_map_type() {
  if constexpr (std::is_same_v<Element, tfloat32>) {
    return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  } else if constexpr (sizeof(Element) == 1) {
    return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  } else {
    static_assert(sizeof(Element) == 2 || sizeof(Element) == 4, "no tensor map has this type");
    return sizeof(Element) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  }
}

// No template, so that a file of many kernels compiles it once.
[[gnu::noinline]] inline CUtensorMap encode_tensor_map(const TensorView<const void>& view,
                                                       CUtensorMapDataType type, int element_bytes,
                                                       int swizzle_bytes, Coord box) {
  const auto swizzle = swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                             : CU_TENSOR_MAP_SWIZZLE_32B;
  const Strides& stride = view.ref.stride;
  const cuuint64_t extents[] = {cuuint64_t(view.extent.col), cuuint64_t(view.extent.row),
                                cuuint64_t(stride.batch ? view.batches : 1)};
  const cuuint64_t strides[] = {
      cuuint64_t(stride.row * element_bytes),
      cuuint64_t((stride.batch ? stride.batch : stride.row) * element_bytes)};
  const cuuint32_t box_extents[] = {cuuint32_t(box.col), cuuint32_t(box.row), 1},
                   steps[] = {1, 1, 1};

  // Where rows straddle lines, fetching pairs of lines costs up to a fifth of the speed.
  const auto promotion = view.ref.stride.row * element_bytes % 128 == 0
                             ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                             : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  CUtensorMap map;
  const CUresult status = tensor_map_encoder()(
      &map, type, 3, const_cast<void*>(view.ref.data), extents, strides, box_extents, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("torchlass: driver error " + std::to_string(status) +
                             " in the tensor map of a " + std::to_string(view.extent.row) + " x " +
                             std::to_string(view.extent.col) + " matrix with row stride " +
                             std::to_string(stride.row));
  }
  return map;
}

// A map that moves `box_rows` rows of one box of `Layout` at a time. A broadcast batch has
// extent 1.
template <class Layout, class Element>
CUtensorMap make_tensor_map(const TensorView<Element>& view, int box_rows) {
  return encode_tensor_map(view.template as<const void>(),
                           tensor_map_type<std::remove_const_t<Element>>(), sizeof(Element),
                           Layout::Swizzle::kBytes, {box_rows, Layout::kBoxCols});
}

}  // namespace torchlass::tile
