// The float32 kernels' epilogue. A warp passes its raw sums through shared memory, after which its
// lanes lie along a row. Inputs and outputs then move in whole lines, at any alignment.
#pragma once

#include "torchlass/epilogue/output_op.h"
#include "torchlass/tile/shared_tile.h"
#include "torchlass/tile/tile_iterator.h"
#include "torchlass/warp/policy.h"

namespace torchlass::epilogue {

// `kTransposed`: the accumulators hold the output's transpose.
template <class Map, class OutputOp, bool kTransposed>
class FloatStagedEpilogue {
  static constexpr int kCols = power_of_two_factor(Map::kCols, 32);
  static constexpr int kRegisters = Map::kStripRows * kCols / kWarpSize;
  static constexpr int kIterations = Map::Accumulators::kSize / kRegisters;
  // A buffer lies the way the output does.
  using Layout = tile::SharedTile<float, kTransposed ? kCols : Map::kStripRows,
                                  kTransposed ? Map::kStripRows : kCols>;
  using Tile = tile::TileTraits<Layout::kRows, Layout::kCols, kWarpSize, 1>;
  using Load = tile::TileLoadIterator<Tile, float, tile::Advance::kCol, tile::Space::kGlobal>;
  using Store = tile::TileStoreIterator<Tile, float, tile::Advance::kCol, tile::Space::kGlobal>;
  using LoadSums =
      tile::TileLoadIterator<Tile, float, tile::Advance::kStage, tile::Space::kShared, Layout>;
  // How many accesses have their inputs in flight together.
  static constexpr int kBatch =
      smaller(Tile::kAccesses, Map::Accumulators::kSize > 128                      ? 4
                               : OutputOp::kSources + OutputOp::kColumnVectors > 1 ? 8
                                                                                   : 16);

 public:
  using Accumulators = Array<float, OutputOp::kAccumulators * Map::Accumulators::kSize>;
  static constexpr int kWarpBytes = OutputOp::kAccumulators * Layout::kBytes;

  struct Params {
    Array<typename Store::Params, OutputOp::kOutputs> destination;
    Array<typename Load::Params, OutputOp::kSources> source;
    Array<typename Load::Params, OutputOp::kRowVectors> row_vector;
    Array<typename Load::Params, OutputOp::kColumnVectors> column_vector;
    typename OutputOp::Params output_op;

    explicit Params(const Arguments& args) : output_op(args.scalars) {
      const auto lower = [&]<class Lowered, int kCount>(Array<Lowered, kCount>& to, auto& refs) {
        using Element = std::remove_pointer_t<decltype(Lowered().ref.data)>;
        for (int i = 0; i < kCount; ++i) to[i] = Lowered(args.view<Element>(refs[i]));
      };
      lower(destination, args.outputs);
      lower(source, args.sources);
      lower(row_vector, args.row_vectors);
      lower(column_vector, args.column_vectors);
    }
  };

  TORCHLASS_HOST_DEVICE FloatStagedEpilogue(const Params& params, char* shared, int warp)
      : params_(params), buffers_(shared + warp * kWarpBytes) {}

  TORCHLASS_DEVICE void prefetch_sources(int batch, Coord origin) const {
    TORCHLASS_UNROLL
    for (int i = 0; i < OutputOp::kSources; ++i) {
      TORCHLASS_NO_UNROLL
      for (int iteration = 0; params_.source[i].ref && iteration < kIterations; ++iteration) {
        tile::prefetch_rows<Tile>(params_.source[i], batch, subtile_origin(origin, iteration),
                                  arch::lane_index());
      }
    }
  }

  TORCHLASS_DEVICE void operator()(const Accumulators& d, int batch, Coord origin) const {
    TORCHLASS_NO_UNROLL
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      stage(d, iteration, arch::lane_index());
      __syncwarp();
      store(iteration, batch, origin, arch::lane_index());
      __syncwarp();
    }
  }

  TORCHLASS_HOST_DEVICE void stage(const Accumulators& d, int iteration, int lane) const {
    const auto runs =
        warp::select_runs<Array<Array<float, kRegisters>, OutputOp::kAccumulators>>(d, iteration);
    TORCHLASS_UNROLL
    for (int i = 0; i < runs.kSize * kRegisters; i += 2) {
      const int part = i / kRegisters, r = i % kRegisters;
      const auto place = [&](int reg) {
        return buffers_ + part * Layout::kBytes +
               Layout::offset(Map::coord(lane, reg).transposed_if(kTransposed));
      };
      if constexpr (kTransposed) {
        *reinterpret_cast<float*>(place(r)) = runs[part][r];
        *reinterpret_cast<float*>(place(r + 1)) = runs[part][r + 1];
      } else {
        *reinterpret_cast<float2*>(place(r)) = {runs[part][r], runs[part][r + 1]};
      }
    }
  }

  TORCHLASS_HOST_DEVICE void store(int iteration, int batch, Coord origin, int lane) const {
    const Coord at = subtile_origin(origin, iteration);
    TORCHLASS_NO_UNROLL
    for (int first = 0; first < Tile::kAccesses; first += kBatch) {
      Array<typename OutputOp::Inputs, kBatch> in;
      const auto read = [&](const auto& inputs, bool per_row, auto assign) {
        TORCHLASS_UNROLL
        for (int i = 0; i < inputs.kSize; ++i) {
          if (!inputs[i].ref) continue;
          const Load from(inputs[i], batch, at, lane);
          TORCHLASS_UNROLL
          for (int j = 0; j < kBatch; ++j) assign(in[j], i, from.load(first + per_row * j));
        }
      };
      read(params_.source, true, [](auto& to, int i, float x) { to.source[i] = x; });
      read(params_.row_vector, false, [](auto& to, int i, float x) { to.row_vector[i] = x; });
      read(params_.column_vector, true, [](auto& to, int i, float x) { to.column_vector[i] = x; });
      TORCHLASS_UNROLL
      for (int part = 0; part < OutputOp::kAccumulators; ++part) {
        const LoadSums sums({buffers_ + part * Layout::kBytes}, lane);
        TORCHLASS_UNROLL
        for (int j = 0; j < kBatch; ++j) in[j].accumulator[part] = sums.load(first + j);
      }

      Array<typename OutputOp::Outputs, kBatch> out;
      OutputOp::specialise(params_.output_op, [&](auto function) {
        TORCHLASS_UNROLL
        for (int j = 0; j < kBatch; ++j) out[j] = function(in[j]);
      });
      TORCHLASS_UNROLL
      for (int o = 0; o < OutputOp::kOutputs; ++o) {
        if (!params_.destination[o].ref) continue;
        const Store to(params_.destination[o], batch, at, lane);
        TORCHLASS_UNROLL
        for (int j = 0; j < kBatch; ++j) to.store(first + j, out[j][o]);
      }
    }
  }

 private:
  static TORCHLASS_HOST_DEVICE Coord subtile_origin(Coord warp_origin, int iteration) {
    return (warp_origin + Map::coord(0, iteration * kRegisters)).transposed_if(kTransposed);
  }

  const Params& params_;
  char* buffers_;
};

}  // namespace torchlass::epilogue
