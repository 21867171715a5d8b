#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "torchlass/core/float8.h"
#include "torchlass/core/status.h"
#include "torchlass/epilogue/op.h"
#include "torchlass/launch/arguments.h"
#include "torchlass/reference/tensor_ops.h"

namespace torchlass::reference {

// A float copy of an operand, in packed rows. As `Element`, e4m3 stands for either kind of FP8.
template <class Element>
std::vector<float> packed_floats(const gemm::Operand& operand) {
  auto view = operand.view.as<const Element>();
  const Packing& packing = operand.packing;
  if (packing.depth > 0) view.extent.col = packing.depth;
  const int64_t cols = view.extent.col, plane = view.extent.row * cols;
  std::vector<float> values(view.batches * plane);
  const TensorView<float> packed{{values.data(), {plane, cols, 1}}, view.extent, view.batches};
  if constexpr (sizeof(Element) == 1) {
    for_each_coord(view.batches, view.extent, [&](int batch, Coord at) {
      const e4m3 x = view.at(batch, at);
      const Coord block{at.row / operand.scale_rows, at.col / kScaleBlock};
      packed.at(batch, at) =
          (operand.is_e5m2 ? Numeric<e5m2>::widen({x.bits}) : Numeric<e4m3>::widen(x)) *
          (operand.scales ? *operand.scales.pointer(batch, block) : 1);
    });
  } else if (packing.depth > 0) {
    for_each_coord(view.batches, view.extent, [&](int batch, Coord at) {
      const uint8_t* row = operand.view.ref.as<const uint8_t>().pointer(batch, {at.row, 0});
      packed.at(batch, at) = packing.value<Element>(row, batch, at);
    });
  } else {
    tensor_copy(packed, view);
  }
  return values;
}

// Products summed in double, for each accumulator and element of the output.
template <class Element>
std::vector<float> products(const gemm::Arguments& args, int accumulator, int accumulators) {
  const epilogue::Arguments& io = args.epilogue;
  std::vector<double> sums(size_t(io.batches) * io.extent.row * io.extent.col);
  for (int segment = 0; segment < args.segments; ++segment) {
    const auto a = packed_floats<Element>(args.operand(false, segment));
    const auto b = packed_floats<Element>(args.operand(true, segment * accumulators + accumulator));
    const int64_t depth = args.depth(segment);
    double* sum = sums.data();
    for_each_coord(io.batches, io.extent, [&](int64_t batch, Coord at) {
      const float* row = a.data() + (batch * io.extent.row + at.row) * depth;
      const float* col = b.data() + (batch * io.extent.col + at.col) * depth;
      *sum++ += std::inner_product(row, row + depth, col, 0.0);
    });
  }
  return {sums.begin(), sums.end()};
}

// Runs the Op over the same fragments as an unswapped kernel.
template <class Op>
void run_epilogue(const epilogue::Arguments& args,
                  const std::vector<float> (&sums)[Op::kAccumulators]) {
  const epilogue::Tensors<Op> io(args);
  const auto [rows, cols] = args.extent;
  Op::Reductions::for_each([&]<class R, int kIndex>() {
    if (io.reductions[kIndex])
      std::fill_n(io.reductions[kIndex], R::kOfRows ? rows : cols, float{R::kIdentity});
  });
  for_each_coord(args.batches, args.extent, [&](int batch, Coord first) {
    if (first.row % 16 >= 8 || first.col % 2) return;
    epilogue::Place<4> place{batch};
    typename Op::template Inputs<4> in{};
    for (int i = 0; i < 4; ++i) {
      const Coord at = place.at[i] = first + Coord{i / 2 * 8, i % 2};
      if (!io.contains(at)) continue;
      for (int a = 0; a < Op::kAccumulators; ++a)
        in[a][i] = sums[a][(int64_t{batch} * rows + at.row) * cols + at.col];
      Op::Loads::for_each([&]<class Load, int kIndex>() {
        if (const auto ref = io.loads[kIndex].template as<const typename Load::Element>())
          in[Op::kAccumulators + kIndex][i] = epilogue::to_word(*ref.pointer(batch, at));
      });
    }
    const auto results = Op::evaluate(io.scalars, place, in);
    for (int i = 0; i < 4; ++i) {
      const Coord at = place.at[i];
      if (!io.contains(at)) continue;
      Op::Stores::for_each([&]<class Element, int kIndex>() {
        if (const auto ref = io.stores[kIndex].template as<Element>())
          *ref.pointer(batch, at) = Numeric<Element>::round(results[kIndex][i]);
      });
      Op::Reductions::for_each([&]<class R, int kIndex>() {
        if (!io.reductions[kIndex]) return;
        float& total = io.reductions[kIndex][R::kOfRows ? at.row : at.col];
        total = R::combine(total, results[Op::Stores::kSize + kIndex][i]);
      });
    }
  });
}

// What every kernel must compute. `Element` is the operands' type.
template <class Op, class Element>
void gemm(const gemm::Arguments& args) {
  std::vector<float> products_by_accumulator[Op::kAccumulators];
  for (int i = 0; i < Op::kAccumulators; ++i)
    products_by_accumulator[i] = products<Element>(args, i, Op::kAccumulators);
  run_epilogue<Op>(args.epilogue, products_by_accumulator);
  if (args.beside) {
    // The kernels need this, and tests without a GPU must see it too.
    require(args.beside->a.major == args.a.major && args.beside->b.major == args.b.major,
            "segments side by side need the same layouts");
    gemm<Op, Element>(*args.beside);
  }

  const gemm::OperandSums& sums = args.sums;
  if (!sums.destination) return;
  const gemm::Operand& summed = args.operand(sums.of_b, 0);
  const std::vector<float> rows = packed_floats<Element>(summed);
  for (int64_t i = 0, depth = args.depth(); i < summed.view.extent.row; ++i) {
    const float* row = rows.data() + i * depth;
    const float sum = std::accumulate(row, row + depth, 0.0);
    if (sums.is_float) {
      static_cast<float*>(sums.destination)[i] = sum;
    } else {
      static_cast<Element*>(sums.destination)[i] = Numeric<Element>::round(sum);
    }
  }
}

// The reference in a kernel's place. Config gives Element, Op and FloatOp.
template <class Config>
constexpr gemm::Kernel host_kernel(const char* name) {
  return {name, nullptr, [](const gemm::Arguments& args, const gemm::Schedule&, int, cudaStream_t) {
            if constexpr (!std::is_void_v<typename Config::FloatOp>) {
              if (args.epilogue.float_output)
                return gemm<typename Config::FloatOp, typename Config::Element>(args);
            }
            gemm<typename Config::Op, typename Config::Element>(args);
          }};
}

}  // namespace torchlass::reference
