#pragma once

#include "torchlass/epilogue/output_op.h"
#include "torchlass/tile/shared_tile.h"
#include "torchlass/tile/tile_iterator.h"

namespace torchlass::epilogue {

inline constexpr int kMaxSourceSlots = 4;

// Everything that the staged epilogue derives from a warp's tile, its functor and its share of
// shared memory. An iteration moves one subtile: a piece of one 16-row strip of accumulators.
template <class Element_, class Map_, class OutputOp_, bool kTransposed_, bool kUseTma_,
          int kWarpBudgetBytes>
struct StagedEpilogueTraits {
  using Element = Element_;
  using Map = Map_;
  using OutputOp = OutputOp_;
  using ConvertOp = RoundToNearest<Element>;
  static constexpr bool kTransposed = kTransposed_;
  static constexpr bool kUseTma = kUseTma_;

  // Each of the functor's accumulators in turn, in the map's order.
  using Accumulators = Array<float, OutputOp::kAccumulators * Map::Accumulators::kSize>;

  static constexpr bool kFewRegisters = Accumulators::kSize > 128;

  // An output overwrites the source that arrived in the same buffer.
  static constexpr int kBuffersPerSlot = larger(OutputOp::kOutputs, OutputOp::kSources);

  // As wide as two slots and the spare registers allow.
  static constexpr int kCols = [] {
    int cols = power_of_two_factor(Map::kCols, (kFewRegisters ? 32 : 64) / OutputOp::kAccumulators);
    while (2 * kBuffersPerSlot * Map::kStripRows * cols * sizeof(Element) > kWarpBudgetBytes)
      cols /= 2;
    return cols;
  }();
  static constexpr int kRegisters = Map::kStripRows * kCols / kWarpSize;
  static constexpr int kIterations = Map::Accumulators::kSize / kRegisters;
  static constexpr int kIterationsPerStrip = Map::kCols / kCols;

  // A buffer lies the way the output does.
  using Layout = tile::SharedTile<Element, kTransposed ? kCols : Map::kStripRows,
                                  kTransposed ? Map::kStripRows : kCols>;
  static constexpr int kSlotBytes = kBuffersPerSlot * Layout::kBytes;
  // With a whole number of laps to a strip, the ring's position is a constant and takes no
  // register.
  static constexpr int kSlots = [] {
    int slots = smaller(kWarpBudgetBytes / kSlotBytes, 8);
    while (kFewRegisters && slots > 2 && kIterationsPerStrip % slots != 0) --slots;
    return slots;
  }();

  // Sources that come by TMA have a ring of their own, which takes the place of the later slots.
  static constexpr int kSourceBytes = larger(OutputOp::kSources, 1) * Layout::kBytes;
  static constexpr int kSlotsBesideSources =
      2 * (kSlotBytes + kSourceBytes) <= kWarpBudgetBytes ? 2 : 1;
  static constexpr int kSourceRingOffset = kSlotsBesideSources * kSlotBytes;
  // Likewise, and an even number of laps makes the barriers' phases constants too.
  static constexpr int kSourceSlots = [] {
    int slots = smaller((kWarpBudgetBytes - kSourceRingOffset) / kSourceBytes,
                        smaller(kIterationsPerStrip, kMaxSourceSlots));
    while (kFewRegisters && slots > 2 && kIterationsPerStrip % (2 * slots) != 0) --slots;
    return slots;
  }();
  static constexpr int kWarpBytes =
      larger(kSlots * kSlotBytes, kSourceRingOffset + kSourceSlots * kSourceBytes);

  using Tile = tile::TileTraits<Layout::kRows, Layout::kCols, kWarpSize>;
  using GlobalLoadSource =
      tile::TileLoadIterator<Tile, Element, tile::Advance::kCol, tile::Space::kGlobal>;
  using SharedStoreSource =
      tile::TileStoreIterator<Tile, Element, tile::Advance::kStage, tile::Space::kShared, Layout>;
  using SharedLoadOutput =
      tile::TileLoadIterator<Tile, Element, tile::Advance::kStage, tile::Space::kShared, Layout>;
  using GlobalStoreOutput =
      tile::TileStoreIterator<Tile, Element, tile::Advance::kCol, tile::Space::kGlobal>;

  // A block is what one ldmatrix or stmatrix moves. Its matrix `j` is registers 2j and 2j + 1.
  static constexpr int kMatrices =
      smaller(kRegisters / 2, kFewRegisters&& OutputOp::kSources + OutputOp::kOutputs > 2 ? 2 : 4);
  static constexpr int kBlockRegisters = 2 * kMatrices;
  static constexpr int kBlocks = kRegisters / kBlockRegisters;

  // Where a subtile starts in the output, given where the warp's accumulators start.
  static TORCHLASS_HOST_DEVICE constexpr Coord subtile_origin(Coord warp_origin, int iteration) {
    return (warp_origin + Map::coord(0, iteration * kRegisters)).transposed_if(kTransposed);
  }

  // The buffer row that `lane` names to ldmatrix and stmatrix.
  static TORCHLASS_HOST_DEVICE constexpr int matrix_row_offset(int block, unsigned lane) {
    const Coord matrix =
        Map::coord(0, lane / 8 % kMatrices * 2) + Map::coord(0, block * kBlockRegisters);
    return Layout::offset(matrix.transposed_if(kTransposed) + Coord{static_cast<int>(lane % 8), 0});
  }

  // The same for every block from one register. The swizzle is an XOR, so the two parts combine by
  // one.
  struct LanePlace {
    int lane, first_row;

    TORCHLASS_HOST_DEVICE explicit LanePlace(int lane)
        : lane(lane), first_row(matrix_row_offset(0, lane)) {}
    TORCHLASS_HOST_DEVICE int matrix_row(int block) const {
      return first_row ^ matrix_row_offset(block, 0);
    }
  };

  // Where a lane's pair of one matrix belongs, for GPUs without stmatrix.
  static TORCHLASS_HOST_DEVICE constexpr int pair_offset(int block, int matrix, int lane) {
    return Layout::offset(Map::coord(lane, block * kBlockRegisters + 2 * matrix));
  }
};

}  // namespace torchlass::epilogue
