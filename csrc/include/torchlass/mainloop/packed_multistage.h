// The portable kernel's Mainloop for a packed weight, which is decoded in registers.
//
// mma.sync's B gives a lane the same rows and pairs as wgmma's A, so the Hopper kernel's decoders
// serve with no swap. Every tile takes K in the same order, so a weight's sums have the same bits
// in each.
#pragma once

#include "torchlass/mainloop/packed_slices.h"
#include "torchlass/mainloop/stage_filler.h"
#include "torchlass/tile/packed_stream.h"
#include "torchlass/tile/packed_tile.h"
#include "torchlass/warp/mma_tensor_op.h"

namespace torchlass::mainloop {

// Config gives what WarpGrid needs, with bytes as ElementB. A launch may have from kStages to
// `kMostStages` stages, and registers are shared out for `kMostBlocks` on an SM.
template <class Config, int kMostStages, int kMostBlocks, class Window>
struct PackedMultistage : WarpGrid<Config> {
  using Element = typename Config::ElementA;
  using Grid = WarpGrid<Config>;
  using Grid::kMinStages, Grid::kStageBytes, Grid::kThreads, Grid::kTilesB, Grid::offset_of_b;
  using typename Grid::Tile, typename Grid::WarpShape;
  static constexpr int kMaxStages = kMostStages, kBlocksPerSm = kMostBlocks;
  static constexpr bool kAdmitsLate = true;

  using Policy = warp::MmaTensorOpPolicy<arch::MmaSync<Element>>;
  using Mma = warp::MmaTensorOp<WarpShape, Policy>;
  using Map = typename Mma::Map;
  using Accumulators = Array<float, kTilesB * Map::Accumulators::kSize>;

  static constexpr int kSlice = 32, kSlices = Tile::kK / kSlice, kSubsteps = kSlice / Mma::kDepth;
  static_assert(Grid::Warps::kK == 1 && Grid::kSegmentsK == 1 && (kSlices == 2 || kSlices == 4));
  static_assert(kTilesB == 1 || WarpShape::kN == 16, "a stacked weight has one strip in a warp");

  using TileA = tile::OperandTile<Element, Tile::kM, Tile::kK, Major::kK>;
  using TileB = tile::PackedTile<Tile::kN, Tile::kK>;
  using Rows = OwnRows<warp::FragmentMap<Shape<kTilesB * WarpShape::kN, WarpShape::kM>, Policy>,
                       kTilesB, kSlice, kSlices>;
  using Slices = PackedSlices<Rows, TileB>;
  static constexpr int kRowsInPart = Rows::kCount / kTilesB;
  template <int kBits>
  using StreamB = tile::PackedStream<Tile::kN, Tile::kK, kBits, kThreads>;
  template <int kBits>
  using Filler = AlignedFiller<Grid, tile::AlignedStream<Element, TileA, kThreads>, StreamB<kBits>>;

  struct Weight : tile::PackedGroups<Grid::kTilesB> {
    int extent;
  };

  struct Params {
    typename Filler<4>::Params narrow;
    typename Filler<8>::Params wide;
    Weight weight;
    warp::PairDecoder<Element> decoder;
    PackedOperands<Element, kTilesB> in_memory;

    Params() = default;
    explicit Params(const gemm::Arguments& args)
        : narrow(args), wide(args), decoder(args.b.packing.format), in_memory(args) {
      require(args.b.packing.depth > 0, "this kernel needs a packed weight");
      Array<Packing, kTilesB> packings;
      for (int i = 0; i < kTilesB; ++i) packings[i] = args.operand(true, i).packing;
      weight = {{packings, args.b.view.extent.row}, args.b.view.extent.row};
    }

    template <int kBits>
    TORCHLASS_DEVICE const auto& streams() const {
      if constexpr (kBits == 4) {
        return narrow;
      } else {
        return wide;
      }
    }
  };

  static TORCHLASS_DEVICE void multiply(Accumulators& d, const Params& params,
                                        const scheduler::WorkTile& work, char* ring, int stages,
                                        WarpPlace warp) {
    prefetch_scales(params.weight, work);
    Slices::template with_groups<Element, true>(params.weight, params.weight, [&]<class Groups>() {
      run<Groups>(d, params, work, ring, stages, warp);
    });
    __syncthreads();
    const int begin = work.first_step * Tile::kK;
    params.in_memory.template recompute<Map, false, Window>(d, params.weight, work.output_plane,
                                                            work.origin + warp.origin, begin,
                                                            begin + work.steps * Tile::kK);
  }

  // Where a lane's first row starts in the weight's tile.
  template <int kBits>
  static TORCHLASS_HOST_DEVICE int own_offset(Coord warp_origin, int lane) {
    return TileB::template offset<kBits>(0, warp_origin.col + lane / 4);
  }

  // The registers of B for each of a slice's substeps, and each stacked part.
  using SliceB = Array<Array<typename Mma::FragmentB, kTilesB>, kSubsteps>;

#pragma nv_exec_check_disable
  template <int kBits, class DecoderOf>
  static TORCHLASS_HOST_DEVICE SliceB decode_slice(const char* tile, int own, int slice, int lane,
                                                   const DecoderOf& decoder_of) {
    SliceB b;
    TORCHLASS_UNROLL
    for (int row = 0; row < Rows::kCount; ++row) {
      const auto words = Slices::template read<kBits>(tile, own, row, slice);
      const auto decode = decoder_of(row, slice);
      TORCHLASS_UNROLL
      for (int i = 0; i < 2 * kSubsteps; ++i) {
        b[i / 2][Rows::part_of(row)][row % kRowsInPart / 2][row % 2 * 2 + i % 2] =
            Slices::pair(decode, words, i, lane % 4);
      }
    }
    return b;
  }

  // A sum's row of the weight: which of a thread's rows it is, and a lane that has that row.
  struct Owner {
    int row, lane;
  };

  static TORCHLASS_HOST_DEVICE Owner owner_of(int lane, int sum) {
    const int reg = sum % Map::Accumulators::kSize, part = sum / Map::Accumulators::kSize;
    return {part * kRowsInPart + Map::coord(0, reg).col / 8, 4 * Map::coord(lane, reg % 2).col};
  }

 private:
  // The main loop reads scales only one step ahead, which is too late if they come from DRAM.
  static TORCHLASS_DEVICE void prefetch_scales(const Weight& weight,
                                               const scheduler::WorkTile& work) {
    constexpr int kScalesInRequest = 32;
    const int rows = smaller(weight.extent - work.origin.col, int{Tile::kN});
    TORCHLASS_UNROLL
    for (int part = 0; part < kTilesB; ++part) {
      const auto scales = weight.packings[part].scales.template as<const uint16_t>();
      const uint16_t* const first = scales.pointer(work.batch, {work.origin.col, 0});
      TORCHLASS_NO_UNROLL
      for (int64_t i = threadIdx.x * kScalesInRequest; i < rows * scales.stride.row;
           i += kThreads * kScalesInRequest)
        arch::prefetch_l2(first + i);
    }
  }

  template <class Groups, int kBits = Groups::kBits>
  static TORCHLASS_DEVICE void run(Accumulators& d, const Params& params,
                                   const scheduler::WorkTile& work, char* ring, int stages,
                                   WarpPlace warp) {
    const int lane = threadIdx.x % kWarpSize, own = own_offset<kBits>(warp.origin, lane);
    const int first_a = Mma::template matrix_row_offset<TileA, true>(warp.origin.row, 0, lane);
    Groups groups(params.weight, work.batch, work.origin.col + warp.origin.col + lane / 4,
                  work.first_step);
    typename Slices::template Faults<Groups> faults(params.weight.packings[0]);
    Filler<kBits> filler(params.template streams<kBits>(), work);
    char *stage = ring, *const last = ring + (stages - 1) * kStageBytes;

    // Negative steps only copy. A step refills the stage before its own, which every warp has left.
    TORCHLASS_NO_UNROLL
    for (int step = 1 - stages; step < work.steps; ++step) {
      if (step >= 0) wait_for_oldest_stage<kMinStages, kMaxStages>(stages);
      filler.begin(stage);
      filler.copy(stage, 0, 1);
      // Even if no step was left to copy, so that the count of pending groups stays the same.
      arch::cp_async_commit();
      stage = stage == last ? ring : stage + kStageBytes;
      if (step < 0) continue;

      const auto decoder_of = groups.next(params.decoder, step + 1 < work.steps);
      const char* const tile_b = stage + offset_of_b(0);
      faults.look(tile_b, own, lane % 4);
      TORCHLASS_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        const SliceB b = decode_slice<kBits>(tile_b, own, slice, lane, decoder_of);
        TORCHLASS_UNROLL
        for (int substep = 0; substep < kSubsteps; ++substep) {
          typename Mma::FragmentA a;
          Mma::template load_a<TileA>(a, stage, first_a, slice * kSlice + substep * Mma::kDepth);
          TORCHLASS_UNROLL
          for (int part = 0; part < kTilesB; ++part)
            Mma::multiply(&d[part * Map::Accumulators::kSize], a, b[substep][part]);
        }
      }
    }

    faults.share_in_quad();
    // A column's factor serves both of a fragment's rows, in every strip.
    Array<Array<float, 2>, Rows::kCount> factors;
    TORCHLASS_UNROLL
    for (int i = 0; i < 2 * Rows::kCount; ++i)
      factors[i / 2][i % 2] =
          __shfl_sync(~0u, faults.factor(groups, i / 2), owner_of(lane, i % 2).lane);
    TORCHLASS_UNROLL
    for (int i = 0; i < d.kSize; ++i) d[i] *= factors[owner_of(0, i).row][i % 2];
  }
};

}  // namespace torchlass::mainloop
