// The Hopper kernel's types, shared memory and Params, all derived from one Config.
#pragma once

#include "torchlass/epilogue/by_output_type.h"
#include "torchlass/epilogue/float_staged.h"
#include "torchlass/epilogue/staged.h"
#include "torchlass/gemm/cluster_split.h"
#include "torchlass/gemm/operand_sums.h"
#include "torchlass/gemm/pipeline.h"
#include "torchlass/gemm/work_queue.h"
#include "torchlass/tile/tma_loader.h"
#include "torchlass/warp/float_tensor_op.h"

namespace torchlass::gemm {

// Config gives Element, OutputOp, Tile, kProducts, kStages, kConsumers, kPingPong, kBlocksPerSm and
// kSwap. With kSwap the kernel computes the transpose, which puts the output's rows on wgmma's
// flexible side. From here on, A and B are the kernel's own, after any swap.
template <class Config>
struct HopperTraits : Config {
  using Config::kConsumers, Config::kPingPong, Config::kProducts, Config::kStages, Config::kSwap;
  using typename Config::Element, typename Config::OutputOp, typename Config::Tile;
  static constexpr bool kFloat = sizeof(Element) == 4, kInPieces = std::is_same_v<Element, float32>;
  // wgmma reads floats from shared memory only if they are K-major, and cannot split them.
  static constexpr bool kThroughRegisters = kFloat && !kPingPong;
  static constexpr bool kTakesTurns = kPingPong || (kThroughRegisters && kConsumers == 2);
  static_assert(!kPingPong || (kConsumers == 2 && !kInPieces));
  static_assert(!kFloat || Tile::kK == kFloatDepth);

  static constexpr int kConsumerWarps = kConsumers * arch::kWarpgroupWarps;
  static constexpr int kThreads = (kConsumers + 1) * arch::kWarpgroupSize;
  static constexpr int kWarpsPerTile = kPingPong ? arch::kWarpgroupWarps : kConsumerWarps;
  static constexpr int kSummingWarps = arch::kWarpgroupWarps - 1;

  // A lone consumer has all the registers it can address without taking the producer's.
  static constexpr bool kMoveRegisters = kConsumers > 1;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 152;
  static_assert(kProducerRegisters + kConsumers * kConsumerRegisters <= 504);

  // A functor with two accumulators has the two weights' rows stacked in one operand tile. Each
  // thread then holds both values of an output, with no shuffle.
  static constexpr int kStackedA = kSwap ? OutputOp::kAccumulators : 1;
  static constexpr int kStackedB = kSwap ? 1 : OutputOp::kAccumulators;
  static_assert(kStackedA == 1 || kFloat || kWarpsPerTile == arch::kWarpgroupWarps);
  using OutputTile = Shape<Tile::kM / kStackedA, Tile::kN / kStackedB>;
  using LoaderA = tile::TmaLoader<Element, OutputTile::kM, Tile::kK, kProducts * kStackedA,
                                  kStackedA, !kFloat || kThroughRegisters>;
  using ElementB = std::conditional_t<kInPieces, bfloat16, Element>;
  using LoaderB = tile::TmaLoader<ElementB, OutputTile::kN, (kInPieces ? kPieces : 1) * Tile::kK,
                                  kProducts * kStackedB, kStackedB, !kFloat>;
  static constexpr bool kSumsOperand = OutputOp::kCheap && kProducts == 1 && LoaderB::kHasMNMajor;

  using Wgmma = arch::Wgmma<ElementB, Tile::kN>;
  using Operator = std::conditional_t<
      kInPieces, warp::InPieces<Wgmma, kSwap>,
      std::conditional_t<kThroughRegisters, warp::ThroughRegisters<Wgmma>, Wgmma>>;
  using Policy = warp::MmaTensorOpPolicy<Operator, Shape<arch::kWarpgroupWarps, 1>>;
  using Mma = warp::MmaTensorOp<Shape<Tile::kM / kWarpsPerTile, Tile::kN, Tile::kK>, Policy>;
  using Accumulators = typename Mma::Accumulators;
  using OutputMap =
      warp::FragmentMap<Shape<OutputTile::kM / kWarpsPerTile, OutputTile::kN>, Policy>;
  using Split = ClusterSplit<Accumulators, kConsumerWarps>;
  using Cursor = RingCursor<kStages>;

  struct alignas(16) Assignment {
    Coord origin;
    int output_plane, steps;
  };

  struct Control {
    Assignment assignments[kStages];
    Pipeline<kStages> pipeline;
    WorkQueue::Mailbox mailbox;
    arch::Mbarrier delivered[kConsumerWarps];
    epilogue::SourceBarriers sources[kConsumerWarps];
    Turns turns;
    // For ping-pong, whose largest tiles have no register to count in.
    Cursor next_cursor[2];
    int turns_taken[kConsumerWarps];
  };

  // An SM has 228 KB, and keeps 1 KB of it for each block.
  static constexpr int kSharedLimit = 228 * 1024 / Config::kBlocksPerSm - 1024;
  static constexpr int kStageBytes = LoaderA::kBytes + LoaderB::kBytes;
  static constexpr int kRingBytes = kStages * kStageBytes;
  using Staging = epilogue::StagedEpilogueTraits<Element, OutputMap, OutputOp, kSwap, true,
                                                 (kSharedLimit - kRingBytes - sizeof(Control)) /
                                                     kConsumerWarps>;
  using Staged = epilogue::StagedEpilogue<Staging>;
  using FloatOutput = epilogue::DirectOutput<OutputOp, Element, epilogue::RoundToNearest<float>>;
  using FloatStaged = epilogue::FloatStagedEpilogue<OutputMap, OutputOp, kSwap>;
  using Epilogue = std::conditional_t<
      kFloat, FloatStaged,
      epilogue::ByOutputType<
          Staged, epilogue::DirectEpilogueTensorOp<OutputMap, FloatOutput, kSwap, kConsumerWarps>>>;
  // Ping-pong hides its stores already, and a larger tile has no registers to spare.
  static constexpr bool kDefersStores =
      !kPingPong && kConsumers == 2 && OutputOp::kCheap && Accumulators::kSize <= 128;
  // A first step of its own frees the accumulators without zeroing them, which would keep the
  // tensor cores waiting between ping-pong's tiles. With a functor it is too slow to compile.
  static constexpr bool kPeelsFirstStep = kPingPong && OutputOp::kCheap;

  struct Shared {
    char ring[kRingBytes];
    char staging[kConsumerWarps * std::conditional_t<kFloat, FloatStaged, Staging>::kWarpBytes];
    Control control;
  };
  static_assert(sizeof(Shared) <= kSharedLimit && kStageBytes % 1024 == 0);

  struct Params {
    TileScheduler scheduler;
    unsigned* tile_counter;
    int prefetch_a, prefetch_b, admit_next_steps;
    Divisor splits;
    SumParams sums;
    typename LoaderA::Params a;
    typename LoaderB::Params b;
    typename Epilogue::Params epilogue;

    Params(const Arguments& args, const Schedule& schedule)
        : scheduler(args, schedule, {OutputTile::kM, OutputTile::kN}, Tile::kK, kSwap),
          tile_counter(schedule.tile_counter),
          prefetch_a((kSwap ? schedule.b : schedule.a).prefetch_steps),
          prefetch_b((kSwap ? schedule.a : schedule.b).prefetch_steps),
          admit_next_steps(schedule.admit_next_steps),
          splits(schedule.cluster_splits),
          sums(args, {Tile::kM, Tile::kN}, kSwap),
          epilogue(args.epilogue) {
      require(args.depth() > 0, "the Hopper kernel needs K > 0");
      require(schedule.cluster_splits == 1 ||
                  (!kPingPong && !tile_counter &&
                   Split::shared_bytes(schedule.cluster_splits) <= kRingBytes),
              "this kernel cannot sum that many parts of K in a cluster");
      require(!sums.destination || kSumsOperand, "this kernel cannot sum an operand");
      a = lower<LoaderA>(args, schedule, kSwap, scheduler.cluster.col);
      b = lower<LoaderB>(args, schedule, !kSwap, scheduler.cluster.row);
    }

    template <class Loader>
    static typename Loader::Params lower(const Arguments& args, const Schedule& schedule,
                                         bool callers_b, int sharers) {
      typename Loader::Views views;
      for (int i = 0; i < views.kSize; ++i) {
        views[i] = args.operand(callers_b, i).view.template as<const typename Loader::Element>();
        if constexpr (kInPieces && std::is_same_v<Loader, LoaderB>) {
          require(args.depth() <= INT_MAX / 4, "float32 in pieces needs K < 2**29");
          views[i].extent.col = kPieces * round_up(args.depth(), kFloatDepth);
        }
      }
      const bool evict_first = (callers_b ? schedule.b : schedule.a).evict_first;
      return {views, args.operand(callers_b, 0).major, sharers,
              evict_first ? arch::CacheHint::kEvictFirst : arch::CacheHint::kNormal};
    }
  };

  // Only the two short K loops depend on the majors, so one kernel holds a copy for each.
  template <class Body>
  static TORCHLASS_DEVICE void with_layouts(const Params& params, Body body) {
    LoaderA::with_tile(params.a.major, [&](auto a) {
      LoaderB::with_tile(params.b.major, [&](auto b) { body(a, b); });
    });
  }
};

}  // namespace torchlass::gemm
