// The portable kernel's Mainloop in 16 bits: a ring of stages, ldmatrix and mma.sync.
#pragma once

#include <bit>

#include "torchlass/mainloop/operand_sums.h"
#include "torchlass/mainloop/stage_filler.h"
#include "torchlass/warp/mma_tensor_op.h"

namespace torchlass::mainloop {

// Config gives what WarpGrid needs, and kMajorA, kMajorB and kAligned. A launch may have from
// kStages to `kMostStages` stages. `AlignedA` is the stream that reads A if it is aligned.
template <class Config, int kMostStages = Config::kStages,
          template <class, class, int> class AlignedA = tile::AlignedStream>
struct Multistage : WarpGrid<Config> {
  using Element = typename Config::ElementA;
  using Grid = WarpGrid<Config>;
  using Grid::kMinStages, Grid::kStageBytes, Grid::kThreads, Grid::kTilesB, Grid::offset_of_b;
  using typename Grid::Tile, typename Grid::WarpShape;
  static constexpr int kMaxStages = kMostStages;
  // Were the next kernel admitted at once, its blocks would crowd into the SMs that are left idle.
  static constexpr bool kAdmitsLate = Config::kAligned;
  // Loads that pass through registers have only other warps to hide behind.
  static constexpr int kBlocksPerSm =
      Config::kAligned ? ceil_div(256, kThreads) : larger(384 / kThreads, 2);

  using TileA = tile::OperandTile<Element, Tile::kM, Tile::kK, Config::kMajorA>;
  using TileB = tile::OperandTile<Element, Tile::kN, Tile::kK, Config::kMajorB>;
  template <template <class, class, class> class Kind, template <class, class, int> class A,
            template <class, class, int> class B>
  using FillerOf = Kind<Grid, A<Element, TileA, kThreads>, B<Element, TileB, kThreads>>;
  using Filler =
      std::conditional_t<Config::kAligned, FillerOf<AlignedFiller, AlignedA, tile::AlignedStream>,
                         FillerOf<UnalignedFiller, tile::UnalignedStream, tile::UnalignedStream>>;
  // With equal tiles, one summer serves either operand.
  static constexpr bool kSumsOperand = TileA::kTransposed && std::is_same_v<TileA, TileB>;

  using Mma = warp::MmaTensorOp<WarpShape, warp::MmaTensorOpPolicy<arch::MmaSync<Element>>>;
  using Map = typename Mma::Map;
  using Accumulators = Array<float, kTilesB * Map::Accumulators::kSize>;
  static constexpr int kSubsteps = WarpShape::kK / Mma::kDepth;
  static_assert(kSubsteps % 2 == 0, "two sets of fragments take turns");
  static constexpr unsigned kAlongRowsOfA = TileA::kTransposed ? WarpShape::kM : WarpShape::kK;
  static constexpr unsigned kAlongRowsOfB = TileB::kTransposed ? WarpShape::kN : WarpShape::kK;
  static_assert(std::has_single_bit(kAlongRowsOfA) && std::has_single_bit(kAlongRowsOfB),
                "a warp's fragments are found by XOR along a tile's rows");
  // A step's copies are spread between its products, as far as the barrier.
  static constexpr int kCopyParts = Config::kAligned ? kSubsteps - 1 : 1;

  struct Params {
    typename Filler::Params operands;
    SumParams sums;

    Params() = default;
    explicit Params(const gemm::Arguments& args)
        : operands(args), sums(args, {Tile::kM, Tile::kN}, false) {
      require(!sums.destination || kSumsOperand, "this kernel cannot sum an operand");
    }
  };

  static TORCHLASS_DEVICE void multiply(Accumulators& d, const Params& params,
                                        const scheduler::WorkTile& work, char* ring, int stages,
                                        WarpPlace warp) {
    if (kMinStages == kMaxStages) stages = kMinStages;
    const int lane = threadIdx.x % kWarpSize;
    char* const last = ring + (stages - 1) * kStageBytes;
    // The stage that is being multiplied, and the one before, which is refilled meanwhile.
    char *current = ring, *spent = last;

    typename Mma::FragmentA fragments_a[2];
    typename Mma::FragmentB fragments_b[2][kTilesB];
    const int first_a = Mma::template matrix_row_offset<TileA, true>(warp.origin.row, warp.k, lane);
    const int first_b =
        Mma::template matrix_row_offset<TileB, false>(warp.origin.col, warp.k, lane);
    const auto load_fragments = [&](int substep) {
      const int k = substep * Mma::kDepth;
      Mma::template load_a<TileA>(fragments_a[substep % 2], current, first_a, k);
      TORCHLASS_UNROLL
      for (int i = 0; i < kTilesB; ++i) {
        Mma::template load_b<TileB>(fragments_b[substep % 2][i], current + offset_of_b(i), first_b,
                                    k);
      }
    };
    OperandSummer<Element, TileA, kThreads / kWarpSize> summer(params.sums, work.origin,
                                                               warp.index);
    const bool summing = kSumsOperand && params.sums.destination;

    Filler filler(params.operands, work);
    TORCHLASS_NO_UNROLL
    for (char* stage = ring; stage != last; stage += kStageBytes) {
      filler.begin(stage);
      filler.copy(stage, 0, 1);
      arch::cp_async_commit();
    }
    wait_for_oldest_stage<kMinStages, kMaxStages>(stages);
    load_fragments(0);

    // Fragments are read one substep ahead of their use, across the stage boundary too.
    TORCHLASS_NO_UNROLL
    for (int step = 0; step < work.steps; ++step) {
      filler.begin(spent);
      if (summing) summer.add(current + params.sums.of_b * offset_of_b(0), arch::lane_index());
      TORCHLASS_UNROLL
      for (int substep = 0; substep < kSubsteps; ++substep) {
        if (substep == kSubsteps - 1) {
          // Even if no step was left to copy, so that the count of pending groups stays the same.
          arch::cp_async_commit();
          wait_for_oldest_stage<kMinStages, kMaxStages>(stages);
          spent = current, current = current == last ? ring : current + kStageBytes;
        }
        load_fragments((substep + 1) % kSubsteps);
        TORCHLASS_UNROLL
        for (int i = 0; i < kTilesB; ++i) {
          Mma::multiply(&d[i * Map::Accumulators::kSize], fragments_a[substep % 2],
                        fragments_b[substep % 2][i]);
        }
        if (substep < kCopyParts) filler.copy(spent, substep, kCopyParts);
      }
    }
    if (summing) summer.store({work.output_plane}, lane);
    __syncthreads();
  }
};

}  // namespace torchlass::mainloop
