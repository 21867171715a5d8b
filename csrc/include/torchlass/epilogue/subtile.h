#pragma once

#include "torchlass/core/status.h"
#include "torchlass/epilogue/staged_traits.h"
#include "torchlass/epilogue/vector_fragment.h"

namespace torchlass::epilogue {

// The arithmetic half of the staged epilogue: runs the functor over one subtile of a warp's
// accumulators, and packs the results the way stmatrix takes them.
template <class Traits>
class SubtileFunctor {
  using Element = typename Traits::Element;
  using OutputOp = typename Traits::OutputOp;
  using Map = typename Traits::Map;
  using Matrices = arch::Matrices<Traits::kMatrices>;
  using BlockInputs = Array<typename OutputOp::Inputs, Traits::kBlockRegisters>;
  static constexpr bool kTransposed = Traits::kTransposed;

 public:
  // The subtile's registers, for each of the functor's accumulators.
  using Run = Array<Array<float, Traits::kRegisters>, OutputOp::kAccumulators>;

  SubtileFunctor() = default;
  explicit SubtileFunctor(const Arguments& args)
      : output_op_(args.scalars), has_first_source_(args.sources[0]) {
    for (int i = 0; i < OutputOp::kRowVectors; ++i) {
      const auto ref = args.row_vectors[i].as<const Element>();
      row_vectors_[i] = {ref.data, ref.stride.col, args.extent.col};
    }
    for (int i = 0; i < OutputOp::kColumnVectors; ++i) {
      const auto ref = args.column_vectors[i].as<const Element>();
      column_vectors_[i] = {ref.data, ref.stride.row, args.extent.row};
    }
    for (int i = 1; i < OutputOp::kSources; ++i)
      require(bool(args.sources[i]), "a source is missing");
  }

  TORCHLASS_DEVICE void prefetch_vectors(Coord warp_origin, int lane) const {
    const Coord first = warp_origin.transposed_if(kTransposed);
    const Coord count =
        Coord{Map::kStrips * Map::kStripDelta, Map::kCols}.transposed_if(kTransposed);
    TORCHLASS_UNROLL
    for (int i = 0; i < OutputOp::kRowVectors; ++i)
      row_vectors_[i].prefetch(first.col, count.col, lane);
    TORCHLASS_UNROLL
    for (int i = 0; i < OutputOp::kColumnVectors; ++i)
      column_vectors_[i].prefetch(first.row, count.row, lane);
  }

  // The vectors' values for `kRegisters` accumulators: one subtile's, a whole tile's, or none.
  template <int kRegisters>
  struct Vectors {
    Array<VectorFragment<Element, Map, kRegisters, !kTransposed>,
          kRegisters ? OutputOp::kRowVectors : 0>
        rows;
    Array<VectorFragment<Element, Map, kRegisters, kTransposed>,
          kRegisters ? OutputOp::kColumnVectors : 0>
        columns;
  };

  template <int kRegisters>
  TORCHLASS_DEVICE Vectors<kRegisters> load_vectors(Coord at, int lane) const {
    Vectors<kRegisters> vectors;
    TORCHLASS_UNROLL
    for (int v = 0; v < vectors.rows.kSize; ++v)
      vectors.rows[v].load(row_vectors_[v], at.col, lane);
    TORCHLASS_UNROLL
    for (int v = 0; v < vectors.columns.kSize; ++v)
      vectors.columns[v].load(column_vectors_[v], at.row, lane);
    return vectors;
  }

  template <class Body>
  TORCHLASS_DEVICE void specialise(Body body) const {
    OutputOp::specialise(output_op_, body);
  }

  // `run` is subtile number `index` of those that `vectors` covers. Its sources lie in `slot`, and
  // `place` is the lane's place in a buffer. Results go to `sink(output, block, matrices)`.
  template <bool kWithSources, class Function, class AnyVectors, class Sink>
  TORCHLASS_DEVICE void apply(Function function, const Run& run, const AnyVectors& vectors,
                              int index, const char* slot, typename Traits::LanePlace place,
                              Sink sink) const {
    const typename Traits::ConvertOp convert{convert_op_};
    TORCHLASS_UNROLL
    for (int block = 0; block < Traits::kBlocks; ++block) {
      BlockInputs in;
      TORCHLASS_UNROLL
      for (int r = 0; r < in.kSize; ++r) {
        TORCHLASS_UNROLL
        for (int a = 0; a < run.kSize; ++a) in[r].accumulator[a] = run[a][block * in.kSize + r];
      }
      const int first = index * Traits::kRegisters + block * in.kSize;
      spread(vectors.rows, first, place.lane,
             [&](int r, int v, float x) { in[r].row_vector[v] = x; });
      spread(vectors.columns, first, place.lane,
             [&](int r, int v, float x) { in[r].column_vector[v] = x; });
      if constexpr (kWithSources) read_sources(in, slot + place.matrix_row(block));

      Array<Matrices, OutputOp::kOutputs> out;
      TORCHLASS_UNROLL
      for (int j = 0; j < Traits::kMatrices; ++j) {
        const auto low = function(in[2 * j]), high = function(in[2 * j + 1]);
        TORCHLASS_UNROLL
        for (int o = 0; o < out.kSize; ++o) out[o][j] = convert(low[o], high[o]);
      }
      TORCHLASS_UNROLL
      for (int o = 0; o < out.kSize; ++o) sink(o, block, out[o]);
    }
  }

 private:
  template <class Fragments, class Assign>
  static TORCHLASS_DEVICE void spread(const Fragments& vectors, int first_register, int lane,
                                      Assign assign) {
    TORCHLASS_UNROLL
    for (int v = 0; v < Fragments::kSize; ++v) {
      TORCHLASS_UNROLL
      for (int first = 0; first < Traits::kBlockRegisters; first += 4) {
        const auto values = vectors[v].values(first_register + first, lane);
        TORCHLASS_UNROLL
        for (int r = 0; r < 4; ++r) assign(first + r, v, values[r]);
      }
    }
  }

  TORCHLASS_DEVICE void read_sources(BlockInputs& in, const char* row) const {
    TORCHLASS_UNROLL
    for (int s = 0; s < OutputOp::kSources; ++s) {
      Matrices pairs{};
      // Only the first source can be left out while others are given.
      if (s > 0 || has_first_source_)
        pairs = arch::ldmatrix<Traits::kMatrices, kTransposed>(row + s * Traits::Layout::kBytes);
      TORCHLASS_UNROLL
      for (int r = 0; r < in.kSize; ++r)
        in[r].source[s] = Numeric<Element>::unpack(pairs[r / 2], r % 2);
    }
  }

  typename OutputOp::Params output_op_;
  typename Traits::ConvertOp::Params convert_op_;
  bool has_first_source_;
  Array<VectorView<Element>, OutputOp::kRowVectors> row_vectors_;
  Array<VectorView<Element>, OutputOp::kColumnVectors> column_vectors_;
};

}  // namespace torchlass::epilogue
