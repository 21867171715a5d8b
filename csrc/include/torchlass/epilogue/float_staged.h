// The float32 kernels' epilogue. A warp passes its raw sums through shared memory, after which its
// lanes lie along a row. Inputs and outputs then move in whole lines, at any alignment.
#pragma once

#include "torchlass/epilogue/float_rows.h"
#include "torchlass/tile/shared_tile.h"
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
  // As many elements in flight as the registers beside the accumulators allow.
  static constexpr int kBatch =
      smaller(kRegisters, Map::Accumulators::kSize > 128                      ? 4
                          : OutputOp::kSources + OutputOp::kColumnVectors > 1 ? 8
                                                                              : 16);
  using ByQuads = FloatRows<Layout, OutputOp, 4, kBatch>;
  using ByElements = FloatRows<Layout, OutputOp, 1, 4>;

 public:
  using Accumulators = Array<float, OutputOp::kAccumulators * Map::Accumulators::kSize>;
  static constexpr int kWarpBytes = OutputOp::kAccumulators * Layout::kBytes;

  struct Params {
    ByQuads by_quads;
    ByElements by_elements;
    bool aligned;

    explicit Params(const Arguments& args)
        : by_quads(args), by_elements(args), aligned(by_quads.is_aligned()) {}
  };

  TORCHLASS_DEVICE FloatStagedEpilogue(const Params& params, char* shared, int warp)
      : params_(params), buffers_(shared + warp * kWarpBytes) {}

  TORCHLASS_DEVICE void prefetch_sources(int batch, Coord origin) const {
    TORCHLASS_UNROLL
    for (int i = 0; i < OutputOp::kSources; ++i) {
      const auto& source = params_.by_quads.source[i];
      TORCHLASS_NO_UNROLL
      for (int iteration = 0; source.ref && iteration < kIterations; ++iteration)
        tile::prefetch_rows<Layout>(source, batch, subtile_origin(origin, iteration),
                                    arch::lane_index());
    }
  }

  TORCHLASS_DEVICE void operator()(const Accumulators& d, int batch, Coord origin) const {
    TORCHLASS_NO_UNROLL
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      stage(d, iteration, arch::lane_index());
      __syncwarp();
      const Coord at = subtile_origin(origin, iteration);
      if (params_.aligned) {
        params_.by_quads.store(buffers_, batch, at, arch::lane_index());
      } else {
        params_.by_elements.store(buffers_, batch, at, arch::lane_index());
      }
      __syncwarp();
    }
  }

 private:
  static TORCHLASS_DEVICE Coord subtile_origin(Coord warp_origin, int iteration) {
    return (warp_origin + Map::coord(0, iteration * kRegisters)).transposed_if(kTransposed);
  }

  TORCHLASS_DEVICE void stage(const Accumulators& d, int iteration, int lane) const {
    const auto runs =
        warp::select_runs<Array<Array<float, kRegisters>, OutputOp::kAccumulators>>(d, iteration);
    // The swizzle is an XOR, so the lane's part of an offset and the register's combine by one.
    const auto offset = [](int lane, int reg) {
      return Layout::offset(Map::coord(lane, reg).transposed_if(kTransposed));
    };
    const int first = offset(lane, 0);
    TORCHLASS_UNROLL
    for (int i = 0; i < runs.kSize * kRegisters; i += 2) {
      const int part = i / kRegisters, r = i % kRegisters;
      const auto place = [&](int reg) {
        return buffers_ + part * Layout::kBytes + (first ^ offset(0, reg));
      };
      if constexpr (kTransposed) {
        *reinterpret_cast<float*>(place(r)) = runs[part][r];
        *reinterpret_cast<float*>(place(r + 1)) = runs[part][r + 1];
      } else {
        *reinterpret_cast<float2*>(place(r)) = {runs[part][r], runs[part][r + 1]};
      }
    }
  }

  const Params& params_;
  char* buffers_;
};

}  // namespace torchlass::epilogue
