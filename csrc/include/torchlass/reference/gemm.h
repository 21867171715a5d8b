#pragma once

#include <vector>

#include "torchlass/gemm/arguments.h"
#include "torchlass/reference/tensor_ops.h"

namespace torchlass::reference {

// A float copy of a view, in packed rows.
template <class Element>
std::vector<float> packed_floats(const TensorView<const Element>& view) {
  const int64_t cols = view.extent.col, plane = view.extent.row * cols;
  std::vector<float> values(view.batches * plane);
  tensor_copy(TensorView<float>{{values.data(), {plane, cols, 1}}, view.extent, view.batches},
              view);
  return values;
}

// What every kernel must compute: products summed in double, then the kernels' own functor.
template <class OutputOp, class Element, class ElementOut>
void gemm(const gemm::Arguments& args) {
  const epilogue::Arguments& io = args.epilogue;
  const std::vector<float> a = packed_floats(args.a.view.as<const Element>());
  const std::vector<float> b = packed_floats(args.b.view.as<const Element>());
  const int64_t depth = args.depth();

  for_each_coord(io.batches, io.extent, [&](int batch, Coord at) {
    const float* row = a.data() + (int64_t{batch} * io.extent.row + at.row) * depth;
    const float* col = b.data() + (int64_t{batch} * io.extent.col + at.col) * depth;
    double sum = 0;
    for (int64_t k = 0; k < depth; ++k) sum += double{row[k]} * col[k];

    epilogue::Inputs<OutputOp> in{static_cast<float>(sum)};
    for (int i = 0; i < OutputOp::kVectors; ++i) {
      if (io.vectors[i]) in.vector[i] = to_float(*io.vectors[i].as<const Element>().pointer(0, at));
    }
    for (int i = 0; i < OutputOp::kSources; ++i) {
      if (io.sources[i])
        in.source[i] = to_float(*io.sources[i].as<const ElementOut>().pointer(batch, at));
    }
    const auto out = OutputOp{io.scalars}(in);
    for (int i = 0; i < OutputOp::kOutputs; ++i) {
      if (io.outputs[i])
        *io.outputs[i].as<ElementOut>().pointer(batch, at) = Numeric<ElementOut>::round(out[i]);
    }
  });
}

}  // namespace torchlass::reference
