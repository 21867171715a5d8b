#pragma once

#include <numeric>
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
  const auto packed = [](const gemm::Operand& operand) {
    return packed_floats(operand.view.as<const Element>());
  };
  const std::vector<float> a[] = {packed(args.a), packed(args.second_a)},
                           b[] = {packed(args.b), packed(args.second_b)};
  const int64_t depth = args.depth();

  for_each_coord(io.batches, io.extent, [&](int batch, Coord at) {
    const auto dot = [&](int which_a, int which_b) {
      const float* row = a[which_a].data() + (int64_t{batch} * io.extent.row + at.row) * depth;
      const float* col = b[which_b].data() + (int64_t{batch} * io.extent.col + at.col) * depth;
      return std::inner_product(row, row + depth, col, 0.0);
    };
    typename OutputOp::Inputs in;
    for (int i = 0; i < OutputOp::kAccumulators; ++i) {
      in.accumulator[i] = dot(0, i) + (args.second_a.view.ref ? dot(1, 1) : 0);
    }
    const auto read = [&]<class Stored>(auto& values, const auto& refs, Stored) {
      for (int i = 0; i < values.kSize; ++i) {
        if (refs[i]) values[i] = to_float(*refs[i].template as<const Stored>().pointer(batch, at));
      }
    };
    read(in.row_vector, io.row_vectors, Element{});
    read(in.column_vector, io.column_vectors, Element{});
    read(in.source, io.sources, ElementOut{});

    const auto out = epilogue::evaluate<OutputOp>(io.scalars, in);
    for (int i = 0; i < OutputOp::kOutputs; ++i) {
      if (io.outputs[i])
        *io.outputs[i].as<ElementOut>().pointer(batch, at) = Numeric<ElementOut>::round(out[i]);
    }
  });

  const gemm::OperandSums& sums = args.sums;
  for (int i = 0; sums.destination && i < io.extent.transposed_if(sums.of_b).row; ++i) {
    const float* row = (sums.of_b ? b : a)[0].data() + i * depth;
    const float sum = std::accumulate(row, row + depth, 0.0);
    if (sums.is_float) {
      static_cast<float*>(sums.destination)[i] = sum;
    } else {
      static_cast<Element*>(sums.destination)[i] = Numeric<Element>::round(sum);
    }
  }
}

}  // namespace torchlass::reference
