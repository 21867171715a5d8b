// The portable kernel's Mainloop in float32: a cp.async ring, and mma.sync or FMA. It takes any
// major, stride and alignment, but is quickest if its tiles lie as the operands do.
#pragma once

#include "torchlass/mainloop/unsplit_operands.h"
#include "torchlass/mainloop/warp_grid.h"
#include "torchlass/tile/tile_iterator.h"
#include "torchlass/warp/float_tensor_op.h"

namespace torchlass::mainloop {

// Moves one operand's tiles into the ring: by quads if it is aligned and has their major, and
// otherwise by single elements.
template <class Layout, int kThreads>
class FloatLoader {
  template <int kCols, int kElements>
  struct Copier {
    using Box = tile::SharedTile<float, Layout::kRows, kCols>;
    using Traits = tile::TileTraits<Box::kRows, kCols, kThreads, kElements>;
    using Load = tile::TileLoadIterator<Traits, float, tile::Advance::kCol, tile::Space::kGlobal>;
    using Store =
        tile::TileStoreIterator<Traits, float, tile::Advance::kStage, tile::Space::kShared, Box>;

    typename Load::Params params;

    TORCHLASS_DEVICE void copy(char* tile, int batch, Coord origin, int thread) const {
      Load from(params, batch, origin, thread);
      TORCHLASS_UNROLL
      for (int box = 0; box < Layout::kCols / kCols; ++box, ++from)
        tile::copy_async(from, Store({tile + box * Box::kBytes}, thread));
    }
  };
  using Quads = Copier<Layout::kCols, 4>;
  using Elements = Copier<Layout::kBoxCols, 1>;

 public:
  FloatLoader() = default;
  explicit FloatLoader(const TensorView<const float>& view)
      : quads_{typename Quads::Load::Params(view.transposed_if(Layout::kTransposed))},
        elements_{typename Elements::Load::Params(view.transposed_if(Layout::kTransposed))} {}

  TORCHLASS_DEVICE void load(char* tile, int batch, Coord mn_and_k, int thread) const {
    const Coord origin = mn_and_k.transposed_if(Layout::kTransposed);
    if (quads_.params.aligned) {
      quads_.copy(tile, batch, origin, thread);
    } else {
      const int place = Elements::Traits::place_of(thread, elements_.params.ref.stride);
      elements_.copy(tile, batch, origin, place);
    }
  }

 private:
  Quads quads_;
  Elements elements_;
};

// Config gives what WarpGrid needs, in float32 or tfloat32, and kTensorCores and the tiles' kMajorA
// and kMajorB. Only TF32's tensor cores read an MN-major tile.
template <class Config>
struct FloatMultistage : WarpGrid<Config> {
  using Grid = WarpGrid<Config>;
  using Grid::kSegmentsK, Grid::kStageBytes, Grid::kThreads, Grid::kTilesB, Grid::offset_of_b;
  using typename Grid::Tile, typename Grid::WarpShape;
  static constexpr int kStages = Config::kStages;
  static constexpr int kBlocksPerSm = Config::kTensorCores ? 1 : 2;
  static_assert(kSegmentsK == 1 || kTilesB == 1, "B may have segments or be stacked, not both");

  using TileA = tile::OperandTile<float, Tile::kM, Tile::kK, Config::kMajorA>;
  using TileB = tile::OperandTile<float, Tile::kN, Tile::kK, Config::kMajorB>;
  using LoaderA = FloatLoader<TileA, kThreads>;
  using LoaderB = FloatLoader<TileB, kThreads>;

  static constexpr bool kIsInPieces =
      Config::kTensorCores && std::is_same_v<typename Config::ElementA, float32>;
  static_assert(!kIsInPieces || Config::Warps::kK == 1);
  using TensorCores = std::conditional_t<kIsInPieces, warp::InPieces<arch::MmaSync<bfloat16>>,
                                         arch::MmaSync<tfloat32>>;
  using Policy =
      warp::MmaTensorOpPolicy<std::conditional_t<Config::kTensorCores, TensorCores, arch::Fma>>;
  using Mma = warp::MmaTensorOp<WarpShape, Policy>;
  using Map = typename Mma::Map;
  using Accumulators = Array<float, kTilesB * Map::Accumulators::kSize>;

  struct Params {
    Array<int, kSegmentsK> depths;
    Array<LoaderA, kSegmentsK> a;
    Array<LoaderB, kSegmentsK * kTilesB> b;
    gemm::SegmentSteps<kSegmentsK> segments;
    UnsplitOperands<kSegmentsK, kTilesB, Tile::kK> unsplit;

    Params() = default;
    explicit Params(const gemm::Arguments& args) : segments(args, Tile::kK), unsplit(args) {
      require(!args.sums.destination, "this kernel cannot sum an operand");
      for (int i = 0; i < a.kSize; ++i) depths[i] = args.depth(i);
      for (int i = 0; i < a.kSize; ++i)
        a[i] = LoaderA(args.operand(false, i).view.template as<const float>());
      for (int i = 0; i < b.kSize; ++i)
        b[i] = LoaderB(args.operand(true, i).view.template as<const float>());
    }
  };

  static TORCHLASS_DEVICE void multiply(Accumulators& d, const Params& params,
                                        const scheduler::WorkTile& work, char* ring, int,
                                        WarpPlace warp) {
    TORCHLASS_UNROLL
    for (int i = 0; i < kSegmentsK; ++i) {
      multiply_segment(d, params, i, part_in(params.segments, i, work), ring, warp);
      __syncthreads();
    }
  }

  static TORCHLASS_DEVICE void mend(Accumulators& d, const Params& params,
                                    const scheduler::Dense& scheduler, int plane, Coord origin) {
    if constexpr (kIsInPieces)
      params.unsplit.template recompute<Map, false>(d, scheduler, plane, origin);
  }

 private:
  // The work's steps that lie in one segment of K, counted from that segment's start.
  static TORCHLASS_DEVICE scheduler::WorkTile part_in(
      const gemm::SegmentSteps<kSegmentsK>& segments, int segment, scheduler::WorkTile work) {
    if constexpr (kSegmentsK > 1) {
      const int begin = larger(work.first_step, segments.begin(segment));
      const int end = smaller(work.first_step + work.steps, segments.end(segment));
      work.first_step = begin - segments.begin(segment), work.steps = larger(end - begin, 0);
    }
    return work;
  }

  static TORCHLASS_DEVICE void multiply_segment(Accumulators& d, const Params& params, int segment,
                                                const scheduler::WorkTile& work, char* ring,
                                                WarpPlace warp) {
    const int lane = threadIdx.x % kWarpSize, first_k = work.first_step * Tile::kK;
    const auto stage = [&](unsigned step) { return ring + step % kStages * kStageBytes; };

    // Negative steps only load. Each commits, so that the count of pending groups stays the same.
    TORCHLASS_NO_UNROLL
    for (int step = 1 - kStages; step < work.steps; ++step) {
      if (step >= 0) {
        arch::cp_async_wait<kStages - 2>();
        __syncthreads();
      }
      if (const int next = step + kStages - 1; next < work.steps) {
        const int k = first_k + next * Tile::kK;
        // With segments, addresses that follow from the thread's index would spill if they were
        // kept across steps, so the index is read afresh.
        const int thread =
            kSegmentsK > 1 ? threadIdx.x / kWarpSize * kWarpSize + arch::lane_index() : threadIdx.x;
        params.a[segment].load(stage(next), work.batch, {work.origin.row, k}, thread);
        TORCHLASS_NO_UNROLL
        for (int i = 0; i < kTilesB; ++i)
          params.b[segment + i].load(stage(next) + offset_of_b(i), work.batch, {work.origin.col, k},
                                     thread);
      }
      arch::cp_async_commit();
      if (step < 0) continue;
      // A short K is a usual reason to be here, so the zeros past its end are skipped.
      const int depth =
          smaller(WarpShape::kK, params.depths[segment] - first_k - step * Tile::kK - warp.k);
#pragma unroll(Accumulators::kSize > 16 ? 1 : 4)
      for (int k = 0; k < depth; k += Policy::MmaShape::kK) {
        TORCHLASS_UNROLL
        for (int i = 0; i < kTilesB; ++i) {
          Mma::template multiply<TileA, TileB>(&d[i * Map::Accumulators::kSize], stage(step),
                                               stage(step) + offset_of_b(i), warp.origin,
                                               warp.k + k, lane);
        }
      }
    }
  }
};

}  // namespace torchlass::mainloop
