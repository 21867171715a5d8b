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

// A map that moves `box_rows` rows of one box of `Layout` at a time. A broadcast batch has
// extent 1.
template <class Layout, class Element>
CUtensorMap make_tensor_map(const TensorView<Element>& view, int box_rows) {
  // TMA rounds as it loads TF32.
  constexpr auto kType = std::is_same_v<const Element, const tfloat32>
                             ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                         : sizeof(Element) == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                                : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  constexpr auto kSwizzle = Layout::Swizzle::kBytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                            : Layout::Swizzle::kBytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                            : CU_TENSOR_MAP_SWIZZLE_32B;
  const Strides& stride = view.ref.stride;
  const cuuint64_t extents[] = {cuuint64_t(view.extent.col), cuuint64_t(view.extent.row),
                                cuuint64_t(stride.batch ? view.batches : 1)};
  const cuuint64_t strides[] = {stride.row * sizeof(Element),
                                (stride.batch ? stride.batch : stride.row) * sizeof(Element)};
  const cuuint32_t box[] = {Layout::kBoxCols, cuuint32_t(box_rows), 1}, steps[] = {1, 1, 1};

  CUtensorMap map;
  const CUresult status =
      tensor_map_encoder()(&map, kType, 3, const_cast<std::remove_const_t<Element>*>(view.ref.data),
                           extents, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, kSwizzle,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("torchlass: driver error " + std::to_string(status) +
                             " in the tensor map of a " + std::to_string(view.extent.row) + " x " +
                             std::to_string(view.extent.col) + " matrix with row stride " +
                             std::to_string(stride.row));
  }
  return map;
}

}  // namespace torchlass::tile
