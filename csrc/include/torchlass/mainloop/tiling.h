// What the Hopper kernel's mainloops share: the tile's division among warps, and its loads.
#pragma once

#include "torchlass/launch/arguments.h"
#include "torchlass/mainloop/consumer.h"
#include "torchlass/tile/gather_loader.h"
#include "torchlass/tile/tma_loader.h"
#include "torchlass/warp/mma_tensor_op.h"

namespace torchlass::mainloop {

// How A and B reach shared memory.
template <template <class, int, int, Majors, int, int> class OfA = tile::TmaLoader,
          template <class, int, int, Majors, int, int> class OfB = tile::TmaLoader>
struct Loaders {
  template <class Element, int kExtent, int kDepth, Majors kMajors, int kSegments, int kStacked>
  using A = OfA<Element, kExtent, kDepth, kMajors, kSegments, kStacked>;
  template <class Element, int kExtent, int kDepth, Majors kMajors, int kSegments, int kStacked>
  using B = OfB<Element, kExtent, kDepth, kMajors, kSegments, kStacked>;
};

// Config gives ElementA, ElementB, kMajorsA, kMajorsB, Tile, kConsumers, kPingPong, kBlocksPerSm,
// kMaxStages, kSegmentsK, kStacked and kSwap. With kSwap the kernel computes the transpose, which
// puts the output's rows on wgmma's flexible side. A and B are the kernel's own, after any swap.
//
// A row of B's tile has `kPiecesB` elements for each of K.
template <class Config, class Operator, int kPiecesB = 1, class By = Loaders<>>
struct Tiling : Config {
  using Config::kConsumers, Config::kPingPong, Config::kSegmentsK, Config::kStacked, Config::kSwap;
  using typename Config::Tile;
  static_assert(!kPingPong || kConsumers == 2);
  static constexpr int kConsumerWarps = kConsumers * arch::kWarpgroupWarps;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kWarpsPerTile = kPingPong ? arch::kWarpgroupWarps : kConsumerWarps;

  // A functor with two accumulators has the two weights' rows stacked in one operand tile. Each
  // thread then holds both values of an output, with no shuffle.
  static constexpr int kStackedA = kSwap ? kStacked : 1, kStackedB = kSwap ? 1 : kStacked;
  using OutputTile = Shape<Tile::kM / kStackedA, Tile::kN / kStackedB>;
  using LoaderA = typename By::template A<typename Config::ElementA, OutputTile::kM, Tile::kK,
                                          Config::kMajorsA, kSegmentsK, kStackedA>;
  using LoaderB =
      typename By::template B<typename Config::ElementB, OutputTile::kN, kPiecesB * Tile::kK,
                              Config::kMajorsB, kSegmentsK, kStackedB>;
  static constexpr int kGatheringWarps = LoaderA::kGatheringWarps + LoaderB::kGatheringWarps;
  static constexpr int kStageBytes = LoaderA::kBytes + LoaderB::kBytes;
  static_assert(kStageBytes % 1024 == 0);
  using Ring = mainloop::Ring<Config::kMaxStages, kStageBytes>;

  using Policy = warp::MmaTensorOpPolicy<Operator, Shape<arch::kWarpgroupWarps, 1>>;
  using Mma = warp::MmaTensorOp<Shape<Tile::kM / kWarpsPerTile, Tile::kN, Tile::kK>, Policy>;
  using Accumulators = typename Mma::Accumulators;
  using OutputMap =
      warp::FragmentMap<Shape<OutputTile::kM / kWarpsPerTile, OutputTile::kN>, Policy>;

  struct Params {
    typename LoaderA::Params a;
    typename LoaderB::Params b;
    gemm::SegmentSteps<kSegmentsK> segments;

    Params() = default;
    // `cluster` is in the kernel's orientation.
    Params(const gemm::Arguments& args, const gemm::Schedule& schedule, Coord cluster)
        : a(lower<LoaderA, 1>(args, schedule, kSwap, cluster.col)),
          b(lower<LoaderB, kPiecesB>(args, schedule, !kSwap, cluster.row)),
          segments(args, Tile::kK) {}
  };

  // Only the two short K loops depend on the majors, so one kernel holds a copy for each.
  template <class Body>
  static TORCHLASS_DEVICE void with_layouts(const Params& params, Body body) {
    LoaderA::with_layout(
        params.a, [&](auto a) { LoaderB::with_layout(params.b, [&](auto b) { body(a, b); }); });
  }

  // The first row of the warp's warpgroup, in the tile.
  static TORCHLASS_DEVICE int first_row(int warp) {
    return kPingPong ? 0 : warp / arch::kWarpgroupWarps * (OutputTile::kM / kConsumers);
  }

  // A mainloop whose sums can overflow replaces this, to compute those again before the epilogue.
  // It gets a warp's sums, and their Params, scheduler and target.
  static TORCHLASS_DEVICE void mend(auto&, const auto&...) {}

 private:
  template <class Loader, int kPieces>
  static typename Loader::Params lower(const gemm::Arguments& args, const gemm::Schedule& schedule,
                                       bool callers_b, int sharers) {
    typename Loader::Views views;
    for (int i = 0; i < views.kSize; ++i) {
      views[i] = args.operand(callers_b, i).view.template as<const typename Loader::Element>();
      int& depth = views[i].extent.col;
      require(depth > 0, "the Hopper kernel needs K > 0");
      require(kPieces == 1 || depth <= INT_MAX / 4, "float32 in pieces needs K < 2**29");
      if (kPieces > 1) depth = kPieces * round_up(depth, int{Tile::kK});
      if (i * kSegmentsK >= args.segments * views.kSize) depth = 0;
    }
    const gemm::Operand& first = args.operand(callers_b, 0);
    const bool evict_first = (callers_b ? schedule.b : schedule.a).evict_first;
    const auto hint = evict_first ? arch::CacheHint::kEvictFirst : arch::CacheHint::kNormal;
    if constexpr (Loader::kGatheringWarps > 0) {
      return {views, first.picks, sharers};
    } else if constexpr (requires { typename Loader::Packings; }) {
      typename Loader::Packings packings;
      for (int i = 0; i < packings.kSize; ++i) packings[i] = args.operand(callers_b, i).packing;
      return {views, packings, sharers, hint};
    } else {
      require(!first.picks, "this kernel cannot gather that operand");
      typename Loader::Params params{views, first.major, sharers, hint, first.has_any_origin};
      if constexpr (sizeof(typename Loader::Element) == 1)
        params.set_format(first.scales, first.scale_rows, first.view.extent.row, first.is_e5m2);
      return params;
    }
  }
};

}  // namespace torchlass::mainloop
