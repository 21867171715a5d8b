// The epilogue that goes from registers to global memory with no staging.
#pragma once

#include "torchlass/epilogue/output_op.h"
#include "torchlass/epilogue/partitions.h"
#include "torchlass/warp/policy.h"

namespace torchlass::epilogue {

// Applies a functor at given coordinates: reads its inputs, and writes its outputs.
template <class OutputOp_, class ElementVector, class ConvertOp>
struct DirectOutput {
  using OutputOp = OutputOp_;
  using Sums = Array<float, OutputOp::kAccumulators>;
  using Element = typename ConvertOp::Element;

  Array<TensorRef<Element>, OutputOp::kOutputs> destination;
  Array<TensorRef<const Element>, OutputOp::kSources> source;
  // Row vectors, then column vectors.
  Array<TensorRef<const ElementVector>, OutputOp::kRowVectors + OutputOp::kColumnVectors> vector;
  typename OutputOp::Params output_op;
  typename ConvertOp::Params convert_op;
  Coord extent;
  // No inputs to read, and any two neighbouring outputs can leave in one store.
  bool bare_pairs = false;

  DirectOutput() = default;
  explicit DirectOutput(const Arguments& args, typename ConvertOp::Params convert = {})
      : output_op(args.scalars),
        convert_op(convert),
        extent(args.extent),
        bare_pairs(OutputOp::kCheap && !args.has_inputs() && extent.col % 2 == 0) {
    for (int i = 0; i < OutputOp::kOutputs; ++i) {
      destination[i] = args.outputs[i].as<Element>();
      if (destination[i]) bare_pairs &= destination[i].rows_aligned_to(2, sizeof(Element));
    }
    for (int i = 0; i < OutputOp::kSources; ++i) source[i] = args.sources[i].as<const Element>();
    for (int i = 0; i < vector.kSize; ++i) {
      const int column = i - OutputOp::kRowVectors;
      vector[i] = (column < 0 ? args.row_vectors[i] : args.column_vectors[column])
                      .template as<const ElementVector>();
    }
  }

  TORCHLASS_HOST_DEVICE void store(int batch, Coord at, Sums sums) const {
    if (!contains(at)) return;
    typename OutputOp::Inputs in{sums};
    TORCHLASS_UNROLL
    for (int i = 0; i < vector.kSize; ++i) {
      const int column = i - OutputOp::kRowVectors;
      if (vector[i])
        (column < 0 ? in.row_vector[i] : in.column_vector[column]) =
            to_float(*vector[i].pointer(0, at));
    }
    TORCHLASS_UNROLL
    for (int i = 0; i < OutputOp::kSources; ++i) {
      if (source[i]) in.source[i] = to_float(*source[i].pointer(batch, at));
    }
    const auto out = evaluate<OutputOp>(output_op, in);
    TORCHLASS_UNROLL
    for (int i = 0; i < OutputOp::kOutputs; ++i) {
      if (destination[i]) *pointer(i, batch, at) = ConvertOp{convert_op}(out[i]);
    }
  }

  TORCHLASS_HOST_DEVICE void store_bare_pair(int batch, Coord at, Sums left, Sums right) const {
    const auto low = evaluate<OutputOp>(output_op, {left}),
               high = evaluate<OutputOp>(output_op, {right});
    TORCHLASS_UNROLL
    for (int i = 0; i < OutputOp::kOutputs; ++i) {
      auto* pair = reinterpret_cast<typename Numeric<Element>::Pair*>(pointer(i, batch, at));
      if (destination[i] && contains(at)) *pair = ConvertOp{convert_op}(low[i], high[i]);
    }
  }

 private:
  TORCHLASS_HOST_DEVICE bool contains(Coord at) const {
    return at.row < extent.row && at.col < extent.col;
  }
  TORCHLASS_HOST_DEVICE Element* pointer(int output, int batch, Coord at) const {
    return destination[output].pointer(batch, {at.row, 0}) + at.col;
  }
};

// `kTransposed`: the accumulators hold the output's transpose. `kPartitionsK`: that many groups of
// `kWarps` warps each summed a part of K for the same tile, and the first group writes the total.
template <class Map, class Output, bool kTransposed, int kWarps, int kPartitionsK = 1>
class DirectEpilogueTensorOp {
  using Sums = typename Output::Sums;

 public:
  using Accumulators = Array<float, Sums::kSize * Map::Accumulators::kSize>;
  using Params = Output;
  using Partial = PartialSums<Accumulators>;
  static constexpr int kSharedBytes = (kPartitionsK - 1) * kWarps * sizeof(Partial);

  TORCHLASS_HOST_DEVICE DirectEpilogueTensorOp(const Params& params, char* shared, int warp)
      : params_(params),
        partials_(reinterpret_cast<Partial*>(shared) + warp % kWarps * (kPartitionsK - 1)),
        partition_(kPartitionsK > 1 ? warp / kWarps : 0) {}

  TORCHLASS_DEVICE void operator()(Accumulators& d, int batch, Coord origin) const {
    const int lane = arch::lane_index();
    if constexpr (kPartitionsK > 1) {
      deposit(d, lane);
      __syncthreads();
    }
    store(d, batch, origin, lane);
  }

  TORCHLASS_HOST_DEVICE void deposit(const Accumulators& d, int lane) const {
    if (partition_ > 0) partials_[partition_ - 1].deposit(d, lane);
  }

  TORCHLASS_HOST_DEVICE void store(Accumulators& d, int batch, Coord origin, int lane) const {
    if (partition_ > 0) return;
    TORCHLASS_UNROLL
    for (int i = 0; i < kPartitionsK - 1; ++i) partials_[i].add_to(d, lane);

    if (Output::OutputOp::kCheap && !kTransposed && params_.bare_pairs) {
      for_each_pair<power_of_two_factor(Map::kStripRegisters, 16)>(
          d, origin, lane, [&](Coord at, Sums left, Sums right) {
            params_.store_bare_pair(batch, at, left, right);
          });
    } else {
      for_each_pair<Output::OutputOp::kCheap ? 4 : 2>(
          d, origin, lane, [&](Coord at, Sums left, Sums right) {
            params_.store(batch, at.transposed_if(kTransposed), left);
            params_.store(batch, (at + Coord{0, 1}).transposed_if(kTransposed), right);
          });
    }
  }

 private:
  template <int kRun, class Body>
  static TORCHLASS_HOST_DEVICE void for_each_pair(const Accumulators& d, Coord origin, int lane,
                                                  Body body) {
    TORCHLASS_NO_UNROLL
    for (int index = 0; index < Map::Accumulators::kSize / kRun; ++index) {
      const auto runs = warp::select_runs<Array<Array<float, kRun>, Sums::kSize>>(d, index);
      const auto sums = [&](int i) {
        Sums found;
        TORCHLASS_UNROLL
        for (int part = 0; part < Sums::kSize; ++part) found[part] = runs[part][i];
        return found;
      };
      const Coord first = origin + Map::coord(lane, 0) + Map::coord(0, index * kRun);
      TORCHLASS_UNROLL
      for (int i = 0; i < kRun; i += 2) body(first + Map::coord(0, i), sums(i), sums(i + 1));
    }
  }

  const Params& params_;
  Partial* partials_;
  int partition_;
};

}  // namespace torchlass::epilogue
