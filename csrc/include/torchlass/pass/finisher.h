// Runs any Op on sums in memory. A warp takes a few rows of 128 columns, and a lane four of those.
#pragma once

#include "torchlass/epilogue/op.h"
#include "torchlass/launch/finisher.h"
#include "torchlass/launch/launch.h"

namespace torchlass::pass {

template <class Op>
class Finishing : epilogue::Tensors<Op> {
  using Kind = epilogue::Kind;
  using Inputs = typename Op::template Inputs<4>;
  using Results = typename Op::template Results<4>;
  using Reductions = typename Op::Reductions;

  template <class Item, int kCount>
  struct alignas(kCount * sizeof(Item)) Packed : Array<Item, kCount> {};

  static TORCHLASS_HOST_DEVICE constexpr bool reduces_columns() {
    bool found = false;
    Reductions::for_each([&]<class R, int>() { found |= !R::kOfRows; });
    return found;
  }

 public:
  static constexpr int kThreads = 256;
  // Fewer rows for each warp mean more warps, which hide the loads. But for a reduction of columns
  // each warp writes a row of partial results, so it then takes more.
  static constexpr int kRows = reduces_columns() ? 16 : 4, kCols = 4 * kWarpSize;
  static_assert(BlockSums::kUnit % kRows == 0 && BlockSums::kUnit % kCols == 0);

  Finishing(const epilogue::Arguments& args, const BlockSums& sums)
      : epilogue::Tensors<Op>(args),
        sums_(sums),
        warps_{ceil_div(sums.extent.row, kRows), ceil_div(sums.extent.col, kCols)} {
    Op::Loads::for_each([&]<class Load, int kIndex>() {
      if (Load::kKind == Kind::kSource && this->loads[kIndex])
        aligned_ &= this->loads[kIndex].rows_aligned_to(4, sizeof(typename Load::Element));
    });
    Op::Stores::for_each([&]<class Element, int kIndex>() {
      if (this->stores[kIndex])
        aligned_ &= this->stores[kIndex].rows_aligned_to(4, sizeof(Element));
    });
  }

  TORCHLASS_HOST_DEVICE int warps() const { return sums_.batches * warps_.row * warps_.col; }

  // On the host, a warp's lanes must come in order.
  TORCHLASS_HOST_DEVICE void run(int warp, int lane) const {
    const int strip = warp / warps_.col, plane = strip / warps_.row;
    const int batch = sums_.first_batch + plane;
    const Coord inside{strip % warps_.row * kRows, warp % warps_.col * kCols + 4 * lane};
    const Coord first = sums_.origin + inside;
    const int wanted = sums_.wanted_rows ? *sums_.wanted_rows : sums_.extent.row;
    const int rows = smaller(kRows, wanted - inside.row);
    // A lane past the edge has no columns, but takes part in its warp's shuffles.
    const int cols = smaller(4, sums_.extent.col - inside.col);
    const bool is_whole = aligned_ && cols == 4;
    const int* const ends = sums_.depth_ends;
    const bool has_sums = cols > 0 && (!ends || ends[batch] > (batch > 0 ? ends[batch - 1] : 0));

    Inputs in{};
    load<Kind::kRowVector>(in, batch, first, cols, false);
    Array<epilogue::Fragment<4>, Reductions::kSize> columns;
    Reductions::for_each([&]<class R, int kIndex>() {
      columns[kIndex] = {R::kIdentity, R::kIdentity, R::kIdentity, R::kIdentity};
    });
    TORCHLASS_NO_UNROLL
    for (int row = 0; row < rows; ++row) {
      const Coord at = first + Coord{row, 0};
      if (has_sums && sums_.are_rounded) {
        load_sums<bfloat16>(in, plane, inside + Coord{row, 0});
      } else if (has_sums) {
        load_sums<float>(in, plane, inside + Coord{row, 0});
      }
      load<Kind::kSource>(in, batch, at, cols, is_whole);
      load<Kind::kColumnVector>(in, batch, at, cols, false);
      const epilogue::Place<4> place{batch,
                                     {at, at + Coord{0, 1}, at + Coord{0, 2}, at + Coord{0, 3}}};
      const Results results = Op::evaluate(this->scalars, place, in);
      store(results, batch, at, cols, is_whole);

      Reductions::for_each([&]<class R, int kIndex>() {
        float of_row = R::kIdentity;
        TORCHLASS_UNROLL
        for (int i = 0; i < 4; ++i) {
          float& total = R::kOfRows ? of_row : columns[kIndex][i];
          if (i < cols) total = R::combine(total, results[Op::Stores::kSize + kIndex][i]);
        }
        if (float* const parts = this->reductions[kIndex]; R::kOfRows && parts)
          combine_lanes<R>(parts[int64_t{at.col / kCols} * this->extent.row + at.row], of_row,
                           lane);
      });
    }
    Reductions::for_each([&]<class R, int kIndex>() {
      float* const parts = R::kOfRows ? nullptr : this->reductions[kIndex];
      TORCHLASS_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (parts && i < cols)
          parts[int64_t{first.row / kRows} * this->extent.col + first.col + i] = columns[kIndex][i];
      }
    });
  }

 private:
  template <class Element>
  static TORCHLASS_HOST_DEVICE epilogue::Fragment<4> load_quad(const Element* from) {
    using epilogue::to_word;
    const auto quad = *reinterpret_cast<const Packed<Element, 4>*>(from);
    return {to_word(quad[0]), to_word(quad[1]), to_word(quad[2]), to_word(quad[3])};
  }

  template <class Element>
  TORCHLASS_HOST_DEVICE void load_sums(Inputs& in, int plane, Coord at) const {
    TORCHLASS_UNROLL
    for (int i = 0; i < Op::kAccumulators; ++i)
      in[i] = load_quad(sums_.products[i].template as<const Element>().pointer(plane, at));
  }

  template <Kind kKind>
  TORCHLASS_HOST_DEVICE void load(Inputs& in, int batch, Coord at, int cols, bool is_whole) const {
    Op::Loads::for_each([&]<class Load, int kIndex>() {
      if constexpr (Load::kKind == kKind) {
        const auto ref = this->loads[kIndex].template as<const typename Load::Element>();
        if (!ref) return;
        const auto* const from = ref.pointer(batch, at);
        epilogue::Fragment<4>& to = in[Op::kAccumulators + kIndex];
        if constexpr (kKind == Kind::kColumnVector) {
          const float word = epilogue::to_word(*from);
          to = {word, word, word, word};
        } else if (is_whole) {
          to = load_quad(from);
        } else {
          TORCHLASS_UNROLL
          for (int i = 0; i < 4; ++i) {
            if (i < cols) to[i] = epilogue::to_word(from[i * ref.stride.col]);
          }
        }
      }
    });
  }

  TORCHLASS_HOST_DEVICE void store(const Results& results, int batch, Coord at, int cols,
                                   bool is_whole) const {
    Op::Stores::for_each([&]<class Element, int kIndex>() {
      using Convert = Numeric<Element>;
      const auto ref = this->stores[kIndex].template as<Element>();
      if (!ref) return;
      Element* const to = ref.pointer(batch, {at.row, 0}) + at.col;
      const epilogue::Fragment<4>& values = results[kIndex];
      if (is_whole) {
        *reinterpret_cast<Packed<typename Convert::Pair, 2>*>(to) = {
            {{Convert::pack(values[0], values[1]), Convert::pack(values[2], values[3])}}};
      } else {
        TORCHLASS_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (i < cols) to[i] = Convert::round(values[i]);
        }
      }
    });
  }

  template <class R>
  static TORCHLASS_HOST_DEVICE void combine_lanes(float& result, float value, int lane) {
#ifdef __CUDA_ARCH__
    TORCHLASS_UNROLL
    for (int bit = 1; bit < kWarpSize; bit *= 2)
      value = R::combine(value, __shfl_xor_sync(~0u, value, bit));
    if (lane == 0) result = value;
#else
    result = lane == 0 ? value : R::combine(result, value);
#endif
  }

  BlockSums sums_;
  Coord warps_;
  // Whether any four neighbours of the sources and the outputs can move in one access.
  bool aligned_ = true;
};

template <class Op>
__global__ void __launch_bounds__(Finishing<Op>::kThreads)
    finish_sums(const __grid_constant__ Finishing<Op> finishing) {
  const int warp = blockIdx.x * (Finishing<Op>::kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  if (warp < finishing.warps()) finishing.run(warp, threadIdx.x % kWarpSize);
}

template <class Op>
void finish(const epilogue::Arguments& args, const BlockSums& sums,
            std::optional<cudaStream_t> stream) {
  constexpr int kThreads = Finishing<Op>::kThreads;
  const Finishing<Op> finishing(args, sums);
  if (stream) {
    const int blocks = ceil_div(finishing.warps(), kThreads / kWarpSize);
    return gemm::launch(finish_sums<Op>, finishing, {.blocks = blocks, .threads = kThreads},
                        *stream);
  }
  for (int warp = 0; warp < finishing.warps(); ++warp) {
    for (int lane = 0; lane < kWarpSize; ++lane) finishing.run(warp, lane);
  }
}

// `FloatOp` is for float32 outputs, or void. Families whose Ops are alike share their kernels.
template <class Op, class FloatOp>
constexpr Finisher finisher(const char* name, bool is_linear) {
  return {name,
          is_linear,
          {Finishing<Op>::kRows, Finishing<Op>::kCols},
          [](const epilogue::Arguments& args, const BlockSums& sums,
             std::optional<cudaStream_t> stream) {
            if constexpr (!std::is_void_v<FloatOp>) {
              if (args.float_output) return finish<FloatOp>(args, sums, stream);
            }
            finish<Op>(args, sums, stream);
          }};
}

}  // namespace torchlass::pass
