// The staged epilogue's quick path, for one strip of accumulators. All traffic goes by TMA.
//
// One warp per scheduler runs this, so only its own independent instructions hide latency. A
// subtile's sources are therefore read one subtile early, and its store starts half a subtile late.
#pragma once

#include "torchlass/epilogue/staging_ring.h"

namespace torchlass::epilogue {

// `d` holds the strip where the first one would be. Only `kOutputs` outputs are computed.
template <bool kWithSources, int kOutputs, class Traits, class Function, class Vectors>
TORCHLASS_DEVICE void store_strip(StagingRing<Traits>& ring, Function function,
                                  const Vectors& vectors, const typename Traits::Accumulators& d,
                                  int batch, Coord origin, bool is_last_strip) {
  using Functor = SubtileFunctor<Traits>;
  using Matrices = typename StagingRing<Traits>::Matrices;
  constexpr int kCount = Traits::kIterationsPerStrip, kBlocks = Traits::kBlocks;
  constexpr int kSlots = kWithSources ? Traits::kSlotsBesideSources : Traits::kSlots;
  // Two sources beside the largest tiles leave no registers for it.
  constexpr bool kPipelined =
      !(Traits::kFewRegisters && kWithSources && Traits::OutputOp::kSources > 1);
  constexpr bool kDelaysStores = kPipelined && (kWithSources || !Traits::OutputOp::kCheap);
  // Registers are scarcest in the first subtile, so nothing waits in them across it.
  const auto is_tight = [](int i) { return Traits::kFewRegisters && i == 0; };
  // How many subtiles' sources have been read once subtile `i` is under way.
  const auto read_by = [&](int i) {
    const bool reads_ahead = kPipelined && Traits::kSourceSlots > 1 && !is_tight(i);
    return i < 0 ? 0 : smaller(i + 1 + reads_ahead, kCount);
  };
  // Refills the slots that subtile `i` has freed, and stores the subtile `staged`.
  const auto exchange = [&](int i, int staged) {
    // The shuffles keep the compiler from computing all subtiles' coordinates ahead, and spilling.
    const Coord at = Traits::kFewRegisters
                         ? Coord{arch::uniform(origin.row), arch::uniform(origin.col)}
                         : origin;
    ring.with_fence([&] {
      if (staged >= 0) {
        ring.template start_store<kOutputs>(ring.template slot<kSlots>(staged), batch,
                                            Traits::subtile_origin(at, staged));
      }
      TORCHLASS_UNROLL
      for (int freed = 0; freed < kCount; ++freed) {
        const int next = freed + Traits::kSourceSlots;
        if (kWithSources && freed >= read_by(i - 1) && freed < read_by(i) &&
            (next < kCount || !is_last_strip))
          ring.sources().request(next, batch, at);
      }
    });
  };

  typename Traits::LanePlace place(arch::lane_index());
  Array<Array<typename Functor::Sources, kBlocks>, kCount> sources;
  TORCHLASS_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (i > 0 && is_tight(i - 1)) place = typename Traits::LanePlace(arch::lane_index());
    const char* tight_sources = kWithSources && is_tight(i) ? ring.sources().wait(i) : nullptr;
    TORCHLASS_UNROLL
    for (int j = i; j < smaller(i + 2, kCount); ++j) {
      if (!kWithSources || is_tight(i) || j < read_by(i - 1) || j >= read_by(i)) continue;
      const char* slot = ring.sources().wait(j);
      TORCHLASS_UNROLL
      for (int block = 0; block < kBlocks; ++block)
        sources[j][block] = ring.params.functor.read_sources(slot + place.matrix_row(block));
    }

    char* const slot = ring.template slot<kSlots>(i);
    Array<Array<Matrices, Traits::OutputOp::kOutputs>, kBlocks> results;
    const auto stage = [&](int block) {
      if (block == 0) ring.template wait_for_stores<kSlots - 1>();
      TORCHLASS_UNROLL
      for (int o = 0; o < kOutputs; ++o) ring.stage(results[block][o], slot, o, block, place);
    };
    const auto run = warp::select_runs<typename Functor::Run>(d, i);
    TORCHLASS_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      if (kWithSources && is_tight(i))
        sources[i][block] =
            ring.params.functor.read_sources(tight_sources + place.matrix_row(block));
      results[block] =
          ring.params.functor.apply(function, run, vectors, i, block, place.lane,
                                    kWithSources ? sources[i][block] : typename Functor::Sources{});
      if (is_tight(i)) stage(block);
      const int midway = is_tight(i) ? kBlocks - 1 : (kBlocks - 1) / 2;
      if (kDelaysStores && block == midway && (kWithSources || i > 0)) exchange(i, i - 1);
    }
    TORCHLASS_UNROLL
    for (int block = 0; block < kBlocks && !is_tight(i); ++block) stage(block);
    if (!kDelaysStores) exchange(i, i);
  }
  if (kDelaysStores) exchange(kCount, kCount - 1);
  if (kWithSources) ring.advance_sources(kCount);
  ring.template advance<kSlots>(kCount);
}

}  // namespace torchlass::epilogue
