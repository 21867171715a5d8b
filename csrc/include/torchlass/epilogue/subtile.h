#pragma once

#include "torchlass/core/status.h"
#include "torchlass/epilogue/staged_traits.h"
#include "torchlass/epilogue/vector_fragment.h"
#include "torchlass/warp/policy.h"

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
  static constexpr bool kNeedsFirstSource = OutputOp::kRowVectors == 0;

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
    for (int i = !kNeedsFirstSource; i < OutputOp::kSources; ++i)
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

  // The vectors' values for `kRegisters` accumulators: one subtile's, a whole strip's, or none.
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

  // One block of each source.
  using Sources = Array<Matrices, OutputOp::kSources>;

  // `row` is the lane's row of the block in the first source's buffer.
  TORCHLASS_DEVICE Sources read_sources(const char* row) const {
    Sources sources{};
    TORCHLASS_UNROLL
    for (int s = 0; s < OutputOp::kSources; ++s) {
      // Only the first source can be left out while others are given.
      if (s > 0 || kNeedsFirstSource || has_first_source_)
        sources[s] =
            arch::ldmatrix<Traits::kMatrices, kTransposed>(row + s * Traits::Layout::kBytes);
    }
    return sources;
  }

  // One block of each output. `run` is subtile number `index` of those that `vectors` covers.
  template <class Function, class AnyVectors>
  TORCHLASS_DEVICE auto apply(Function function, const Run& run, const AnyVectors& vectors,
                              int index, int block, int lane, const Sources& sources) const {
    BlockInputs in;
    TORCHLASS_UNROLL
    for (int r = 0; r < in.kSize; ++r) {
      TORCHLASS_UNROLL
      for (int a = 0; a < run.kSize; ++a) in[r].accumulator[a] = run[a][block * in.kSize + r];
      TORCHLASS_UNROLL
      for (int s = 0; s < sources.kSize; ++s)
        in[r].source[s] = Numeric<Element>::unpack(sources[s][r / 2], r % 2);
    }
    const int first = index * Traits::kRegisters + block * in.kSize;
    spread(vectors.rows, first, lane, [&](int r, int v, float x) { in[r].row_vector[v] = x; });
    spread(vectors.columns, first, lane,
           [&](int r, int v, float x) { in[r].column_vector[v] = x; });

    const typename Traits::ConvertOp convert{convert_op_};
    Array<Matrices, OutputOp::kOutputs> out;
    TORCHLASS_UNROLL
    for (int j = 0; j < Traits::kMatrices; ++j) {
      const auto low = function(in[2 * j]), high = function(in[2 * j + 1]);
      TORCHLASS_UNROLL
      for (int o = 0; o < out.kSize; ++o) out[o][j] = convert(low[o], high[o]);
    }
    return out;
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

  typename OutputOp::Params output_op_;
  typename Traits::ConvertOp::Params convert_op_;
  bool has_first_source_;
  Array<VectorView<Element>, OutputOp::kRowVectors> row_vectors_;
  Array<VectorView<Element>, OutputOp::kColumnVectors> column_vectors_;
};

}  // namespace torchlass::epilogue
