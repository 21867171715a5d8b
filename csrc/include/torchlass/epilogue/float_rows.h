#pragma once

#include "torchlass/epilogue/output_op.h"
#include "torchlass/tile/tile_iterator.h"

namespace torchlass::epilogue {

// Applies a functor to a shared tile of float32 sums, and stores its outputs. A lane takes `kWidth`
// neighbours in each access, and has the inputs of `kBatch` elements in flight together.
template <class Layout, class OutputOp, int kWidth, int kBatch>
struct FloatRows {
  using Tile = tile::TileTraits<Layout::kRows, Layout::kCols, kWarpSize, kWidth>;
  using Access = typename Tile::Access;
  using Load = tile::TileLoadIterator<Tile, float, tile::Advance::kCol, tile::Space::kGlobal>;
  using Store = tile::TileStoreIterator<Tile, float, tile::Advance::kCol, tile::Space::kGlobal>;
  using LoadSums =
      tile::TileLoadIterator<Tile, float, tile::Advance::kStage, tile::Space::kShared, Layout>;

  Array<typename Store::Params, OutputOp::kOutputs> destination;
  Array<typename Load::Params, OutputOp::kSources> source;
  Array<typename Load::Params, OutputOp::kRowVectors> row_vector;
  Array<typename Load::Params, OutputOp::kColumnVectors> column_vector;
  typename OutputOp::Params output_op;

  explicit FloatRows(const Arguments& args) : output_op(args.scalars) {
    const auto lower = [&]<class Lowered, int kCount>(Array<Lowered, kCount>& to, auto& refs) {
      using Element = std::remove_pointer_t<decltype(Lowered().ref.data)>;
      for (int i = 0; i < kCount; ++i) to[i] = Lowered(args.view<Element>(refs[i]));
    };
    lower(destination, args.outputs);
    lower(source, args.sources);
    lower(row_vector, args.row_vectors);
    lower(column_vector, args.column_vectors);
  }

  bool is_aligned() const {
    const auto all = [](const auto& operands) {
      for (int i = 0; i < operands.kSize; ++i) {
        if (operands[i].ref && !operands[i].aligned) return false;
      }
      return true;
    };
    return destination[0].extent.col % kWidth == 0 && all(destination) && all(source) &&
           all(row_vector) && all(column_vector);
  }

  // `sums` has a tile for each of the functor's accumulators, back to back.
  TORCHLASS_DEVICE void store(char* sums, int batch, Coord at, int lane) const {
    constexpr int kAccesses = kBatch / kWidth;
    // A lane keeps its columns, so a row vector is read once.
    Array<Access, OutputOp::kRowVectors> of_columns{};
    TORCHLASS_UNROLL
    for (int i = 0; i < of_columns.kSize; ++i) {
      if (row_vector[i].ref) of_columns[i] = Load(row_vector[i], batch, at, lane).load(0);
    }
#pragma unroll(kWidth > 1 && OutputOp::kCheap ? Tile::kAccesses : 1)
    for (int first = 0; first < Tile::kAccesses; first += kAccesses) {
      using Inputs = typename OutputOp::Inputs;
      Array<Inputs, kBatch> in;
      const auto read = [&](auto field, int index, auto load) {
        TORCHLASS_UNROLL
        for (int j = 0; j < kAccesses; ++j) {
          const Access values = load(first + j);
          TORCHLASS_UNROLL
          for (int i = 0; i < kWidth; ++i) (in[j * kWidth + i].*field)[index] = values[i];
        }
      };
      const auto read_global = [&](auto field, const auto& operands) {
        TORCHLASS_UNROLL
        for (int i = 0; i < operands.kSize; ++i) {
          const Load from(operands[i], batch, at, lane);
          if (operands[i].ref) read(field, i, [&](int access) { return from.load(access); });
        }
      };
      read_global(&Inputs::source, source);
      read_global(&Inputs::column_vector, column_vector);
      TORCHLASS_UNROLL
      for (int i = 0; i < of_columns.kSize; ++i)
        read(&Inputs::row_vector, i, [&](int) { return of_columns[i]; });
      TORCHLASS_UNROLL
      for (int i = 0; i < OutputOp::kAccumulators; ++i) {
        const LoadSums from({sums + i * Layout::kBytes}, lane);
        read(&Inputs::accumulator, i, [&](int access) { return from.load(access); });
      }

      Array<Array<Access, kAccesses>, OutputOp::kOutputs> out;
      OutputOp::specialise(output_op, [&](auto function) {
        TORCHLASS_UNROLL
        for (int j = 0; j < kBatch; ++j) {
          const auto results = function(in[j]);
          TORCHLASS_UNROLL
          for (int o = 0; o < out.kSize; ++o) out[o][j / kWidth][j % kWidth] = results[o];
        }
      });
      TORCHLASS_UNROLL
      for (int o = 0; o < out.kSize; ++o) {
        if (o > 0 && !destination[o].ref) continue;
        const Store to(destination[o], batch, at, lane);
        TORCHLASS_UNROLL
        for (int j = 0; j < kAccesses; ++j) to.store(first + j, out[o][j]);
      }
    }
  }
};

}  // namespace torchlass::epilogue
