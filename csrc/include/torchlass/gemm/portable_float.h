// The portable float32 kernel (sm_80 and later): a cp.async ring and one tile per block. It copies
// single elements into K-major tiles, so one kernel takes any major, stride and alignment.
#pragma once

#include "torchlass/epilogue/direct.h"
#include "torchlass/epilogue/float_staged.h"
#include "torchlass/gemm/launch.h"
#include "torchlass/gemm/scheduler.h"
#include "torchlass/warp/float_tensor_op.h"

namespace torchlass::gemm {

// Moves one operand's tiles into the ring, a box of 32 of K at a time.
template <class Layout, int kThreads>
class FloatStream {
  using Box = tile::SharedTile<float, Layout::kRows, Layout::kBoxCols>;
  using Traits = tile::TileTraits<Box::kRows, Box::kCols, kThreads, 1>;
  using Load = tile::TileLoadIterator<Traits, float, tile::Advance::kCol, tile::Space::kGlobal>;
  using Store =
      tile::TileStoreIterator<Traits, float, tile::Advance::kStage, tile::Space::kShared, Box>;

 public:
  using Params = typename Load::Params;

  TORCHLASS_DEVICE FloatStream(const Params& params, int batch, Coord origin)
      : thread_(Traits::place_of(threadIdx.x, params.ref.stride)),
        from_(params, batch, origin, thread_) {}

  TORCHLASS_DEVICE void load_next(char* tile) {
    TORCHLASS_UNROLL
    for (int box = 0; box < Layout::kBoxes; ++box, ++from_)
      tile::copy_async(from_, Store({tile + box * Box::kBytes}, thread_));
  }

 private:
  int thread_;
  Load from_;
};

// Config gives Element (float32 or tfloat32), OutputOp, Tile, Warps (along M, N and K), kProducts,
// kStages and kTensorCores.
template <class Config>
struct PortableFloatGemm {
  using OutputOp = typename Config::OutputOp;
  using Warps = typename Config::Warps;
  static constexpr int kStages = Config::kStages, kProducts = Config::kProducts;
  static constexpr int kWarpsPerPartition = Warps::kM * Warps::kN;
  static constexpr int kThreads = kWarpsPerPartition * Warps::kK * kWarpSize;

  // A functor with two accumulators has two tiles of B, each half as wide.
  static constexpr int kTilesB = OutputOp::kAccumulators;
  using Tile = Shape<Config::Tile::kM, Config::Tile::kN / kTilesB, Config::Tile::kK>;
  using TileA = tile::OperandTile<float, Tile::kM, Tile::kK, Major::kK>;
  using TileB = tile::OperandTile<float, Tile::kN, Tile::kK, Major::kK>;
  using StreamA = FloatStream<TileA, kThreads>;
  using StreamB = FloatStream<TileB, kThreads>;
  static constexpr int kStageBytes = TileA::kBytes + kTilesB * TileB::kBytes;
  static constexpr int kSharedBytes = kStages * kStageBytes;
  static_assert(kSharedBytes <= 99 * 1024, "consumer cards have 99 KB");

  using TensorCores =
      std::conditional_t<std::is_same_v<typename Config::Element, tfloat32>,
                         arch::MmaSync<tfloat32>, warp::InPieces<arch::MmaSync<bfloat16>>>;
  using Policy =
      warp::MmaTensorOpPolicy<std::conditional_t<Config::kTensorCores, TensorCores, arch::Fma>>;
  using WarpShape = Shape<Tile::kM / Warps::kM, Tile::kN / Warps::kN, Tile::kK / Warps::kK>;
  using Mma = warp::MmaTensorOp<WarpShape, Policy>;
  using Map = typename Mma::Map;

  // The epilogues reuse the ring. A tile that partitions K is too small to gain from staging.
  using Output = epilogue::DirectOutput<OutputOp, float, epilogue::RoundToNearest<float>>;
  using Epilogue = std::conditional_t<
      (Warps::kK > 1),
      epilogue::DirectEpilogueTensorOp<Map, Output, false, kWarpsPerPartition, Warps::kK>,
      epilogue::FloatStagedEpilogue<Map, OutputOp, false>>;
  using Accumulators = typename Epilogue::Accumulators;

  struct Params {
    TileScheduler scheduler;
    Array<typename StreamA::Params, kProducts> a;
    Array<typename StreamB::Params, kProducts * kTilesB> b;
    typename Epilogue::Params epilogue;

    Params(const Arguments& args, const Schedule& schedule)
        : scheduler(args, schedule, {Tile::kM, Tile::kN}, Tile::kK, false),
          epilogue(args.epilogue) {
      require(scheduler.cluster_size() == 1, "the portable kernel has no clusters");
      require(!args.sums.destination, "this kernel cannot sum an operand");
      for (int i = 0; i < a.kSize; ++i)
        a[i] = typename StreamA::Params(args.operand(false, i).view.template as<const float>());
      for (int i = 0; i < b.kSize; ++i)
        b[i] = typename StreamB::Params(args.operand(true, i).view.template as<const float>());
    }
  };

  static TORCHLASS_DEVICE void run(const Params& params, char* ring) {
    const WorkTile work = params.scheduler.work(blockIdx.x, {});
    const int warp = arch::warp_index();
    const Coord warp_origin{warp % Warps::kM * WarpShape::kM,
                            warp / Warps::kM % Warps::kN * WarpShape::kN};
    Accumulators d{};
    TORCHLASS_UNROLL
    for (int product = 0; product < kProducts; ++product) {
      main_loop(d, params, product, work, ring, warp, warp_origin);
      __syncthreads();
    }
    Epilogue(params.epilogue, ring, warp)(d, work.output_plane, work.origin + warp_origin);
  }

 private:
  static TORCHLASS_DEVICE void main_loop(Accumulators& d, const Params& params, int product,
                                         const WorkTile& work, char* ring, int warp,
                                         Coord warp_origin) {
    const int lane = threadIdx.x % kWarpSize, first_k = work.first_step * Tile::kK;
    const int warp_k = Warps::kK > 1 ? warp / kWarpsPerPartition * WarpShape::kK : 0;
    const auto stage = [&](unsigned step) { return ring + step % kStages * kStageBytes; };
    const auto offset_of_b = [](int i) { return TileA::kBytes + i * TileB::kBytes; };
    StreamA a(params.a[product], work.batch, {work.origin.row, first_k});
    StreamB b(params.b[product], work.batch, {work.origin.col, first_k});
    StreamB second_b(params.b[product + kTilesB - 1], work.batch, {work.origin.col, first_k});

    // Negative steps only load. Each commits, so that the count of pending groups stays the same.
    TORCHLASS_NO_UNROLL
    for (int step = 1 - kStages; step < work.steps; ++step) {
      if (step >= 0) {
        arch::cp_async_wait<kStages - 2>();
        __syncthreads();
      }
      if (const int next = step + kStages - 1; next < work.steps) {
        a.load_next(stage(next));
        b.load_next(stage(next) + offset_of_b(0));
        if constexpr (kTilesB > 1) second_b.load_next(stage(next) + offset_of_b(1));
      }
      arch::cp_async_commit();
      if (step < 0) continue;
#pragma unroll(Accumulators::kSize > 16 ? 1 : 4)
      for (int k = 0; k < WarpShape::kK; k += Policy::MmaShape::kK) {
        TORCHLASS_UNROLL
        for (int i = 0; i < kTilesB; ++i) {
          Mma::template multiply<TileA, TileB>(&d[i * Map::Accumulators::kSize], stage(step),
                                               stage(step) + offset_of_b(i), warp_origin,
                                               warp_k + k, lane);
        }
      }
    }
  }
};

template <class Config>
__global__ void __launch_bounds__(PortableFloatGemm<Config>::kThreads, 1)
    portable_float(const __grid_constant__ typename PortableFloatGemm<Config>::Params params) {
  extern __shared__ __align__(1024) char shared[];
  PortableFloatGemm<Config>::run(params, shared);
}

}  // namespace torchlass::gemm
