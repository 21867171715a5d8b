// The driver that passes tiles through shared memory, so that they move in whole lines.
//
// Each warp works alone, so nothing here waits for another warp. A subtile's results go to a slot,
// which leaves while the next subtile is computed.
#pragma once

#include "torchlass/epilogue/reducer.h"
#include "torchlass/epilogue/staging_ring.h"
#include "torchlass/epilogue/vectors.h"
#include "torchlass/warp/policy.h"

namespace torchlass::epilogue {

// One loop takes any loads and any alignment. A kernel may also hold copies of it that are unrolled
// for TMA and for one case each: no loads, vectors only, some sources too, or all of them.
enum Path : unsigned {
  kLooped = 0,
  kBare = 1,
  kWithVectors = 2,
  kWithSources = 4,
  kWithAllSources = 8
};

// `kPaths` is a bit mask of the unrolled ones. The object lasts for one tile.
template <class Traits, unsigned kPaths = kLooped>
class StagedEpilogue {
  using Op = typename Traits::Op;
  using Map = typename Traits::Map;
  using Vectors = StripVectors<Op, Map, Traits::kTransposed>;
  using Window = typename Traits::Window;
  using Reducer = epilogue::Reducer<Op, Map, Traits::kTransposed, Window>;
  static constexpr int kRegisters = Traits::kRegisters;
  static constexpr bool kIsLargest = Traits::Accumulators::kSize > 128;
  static constexpr bool kNeedsLoop = Traits::kHasIterators || Op::Reductions::kSize > 0 ||
                                     !(kPaths & kWithVectors) ||
                                     (Traits::kSources > 0 && !(kPaths & kWithSources));
  template <int kCount>
  using Run = Array<Array<float, kCount>, Op::kAccumulators>;
  template <int kCount>
  using Sources = Array<Array<uint32_t, kCount>, Traits::kSources>;

 public:
  using Accumulators = typename Traits::Accumulators;
  // A lane's values of each store, by default for one subtile.
  template <int kCount = kRegisters>
  using Results = Array<Array<uint32_t, kCount>, Traits::kStores>;

  struct Params : StagingParams<Traits> {
    Path path = kLooped;

    Params() = default;
    Params(const Arguments& args, StagingSlots slots, int warp_budget)
        : StagingParams<Traits>(args, slots, warp_budget) {
      if (!this->out.by_tma || !this->in.by_tma) return;
      const bool has_all = this->in.slot_bytes == Traits::kSources * Traits::kBufferBytes;
      const unsigned able = this->has_sources ? kWithSources | has_all * kWithAllSources
                                              : kWithVectors | !this->has_vectors * kBare;
      path = Path(able & kPaths & -(able & kPaths));
    }
  };

  // Sources that come by TMA need `full`.
  TORCHLASS_DEVICE StagedEpilogue(const Params& params, char* shared, int warp,
                                  arch::Mbarrier* full = nullptr, RingPositions now = {})
      : params_(params),
        start_(arch::uniform_shared(shared + warp * params.warp_bytes)),
        full_(full),
        now_(now) {}

  TORCHLASS_DEVICE RingPositions positions() const { return now_; }

  // For a kernel with one tile, whose main loop used the same shared memory.
  TORCHLASS_DEVICE void run_alone(Accumulators& d, int batch, Coord origin) {
    request_sources(batch, origin);
    run(d, batch, origin);
  }

  // Each tile calls this once, as early as it is sure to call `run`.
  TORCHLASS_DEVICE void request_sources(int batch, Coord origin) {
    if (has_sources<kLooped>()) ring<kLooped>(batch, origin).request_first_sources();
  }

  TORCHLASS_DEVICE void prefetch_vectors(int batch, Coord origin) const {
    if (params_.has_vectors)
      Vectors::prefetch(params_, Window::vector_plane(batch), origin, arch::lane_index());
  }

  TORCHLASS_DEVICE void prefetch_sources(int batch, Coord origin) const {
    if (!has_sources<kLooped>()) return;
    const TilePlace at = Window::place(batch, origin);
    params_.in.for_each_tensor(params_.extent, [&]<class Layout>(auto view, Layout, int) {
      TORCHLASS_NO_UNROLL
      for (int i = 0; i < Traits::kSubtiles; ++i)
        tile::prefetch_rows<Layout>(view, at.batch, Traits::subtile_origin(at.origin, i),
                                    arch::lane_index());
    });
  }

  TORCHLASS_DEVICE void run(Accumulators& d, int batch, Coord origin) {
    // Only the loop masks what a reduction must not see.
    [[maybe_unused]] const bool is_unrolled =
        Reducer::is_inside(params_, origin) &&
        with_path<kPaths>([&]<Path kPath>() { run_strips<kPath>(d, batch, origin); });
    if constexpr (kNeedsLoop) {
      if (!is_unrolled) run_strips<kLooped>(d, batch, origin);
    }
  }

  // `run` in two steps, for a tile of one strip with no sources. The first says whether it can.
  TORCHLASS_DEVICE bool compute_all(Array<Results<>, Traits::kSubtiles>& results,
                                    const Accumulators& d, int batch, Coord origin) const {
    static_assert(Map::kStrips == 1 && Op::Reductions::kSize == 0);
    return with_path<kPaths&(kBare | kWithVectors)>([&]<Path kPath>() {
      Vectors vectors = begin_tile<kPath>(batch, origin);
      Strip strip = begin_strip<kPath>(0, batch, origin, vectors);
      Op::Functor::choose(params_.scalars, [&](const auto& choice) {
        TORCHLASS_UNROLL
        for (int i = 0; i < Traits::kSubtiles; ++i)
          results[i] = compute<kPath>(choice, strip, i * kRegisters,
                                      warp::fixed_runs<Run<kRegisters>>(d, i), {});
      });
    });
  }

  TORCHLASS_DEVICE void store_one(const Array<Results<>, Traits::kSubtiles>& results, int subtile,
                                  int batch, Coord origin) {
    char* const slot = ring<kBare>(batch, origin).wait_for_store_slot();
    TORCHLASS_UNROLL
    for (int i = 0; i < Traits::kSubtiles; ++i) {
      if (i == subtile) stage(results[i], slot, 0, arch::lane_index());
    }
    ring<kBare>(batch, origin).exchange(0, subtile, false);
  }

 private:
  struct Strip {
    int batch;
    Coord origin;
    int lane;
    Reducer reducer;
    const Vectors& vectors;
  };

  template <unsigned kAmong, unsigned kPath = kBare, class Body>
  TORCHLASS_DEVICE bool with_path(Body body) const {
    if constexpr (kAmong & kPath) {
      if (params_.path == kPath) return body.template operator()<Path(kPath)>(), true;
    }
    if constexpr (kPath < kWithAllSources) {
      return with_path<kAmong, 2 * kPath>(body);
    } else {
      return false;
    }
  }

  template <Path kPath>
  TORCHLASS_DEVICE bool has_sources() const {
    return kPath == kLooped ? Traits::kSources > 0 && params_.has_sources : kPath >= kWithSources;
  }

  template <Path kPath>
  TORCHLASS_DEVICE bool has_vectors() const {
    return kPath == kLooped ? params_.has_vectors : kPath != kBare;
  }

  template <Path kPath>
  TORCHLASS_DEVICE StagingRing<Traits, kPath != kLooped> ring(int batch, Coord origin) {
    const TilePlace at = Window::place(batch, origin);
    return {params_, start_, full_, now_, at.batch, at.origin};
  }

  template <Path kPath>
  TORCHLASS_DEVICE Strip begin_strip(int index, int batch, Coord origin, Vectors& vectors) const {
    const int lane = arch::lane_index();
    origin.row += index * Map::kStripDelta;
    if (has_vectors<kPath>())
      vectors.template load<false>(params_, Window::vector_plane(batch), origin, lane);
    return {batch, origin, lane, Reducer(params_, batch, origin, lane), vectors};
  }

  template <Path kPath>
  TORCHLASS_DEVICE Vectors begin_tile(int batch, Coord origin) const {
    Vectors vectors;
    if (has_vectors<kPath>())
      vectors.template load<true>(params_, Window::vector_plane(batch), origin, arch::lane_index());
    return vectors;
  }

  // Strips share one copy of the code, since a whole tile's would overflow the instruction cache.
  template <Path kPath>
  TORCHLASS_DEVICE void run_strips(Accumulators& d, int batch, Coord origin) {
    Vectors vectors = begin_tile<kPath>(batch, origin);
    TORCHLASS_NO_UNROLL
    for (int index = 0;; ++index) {
      Strip strip = begin_strip<kPath>(index, batch, origin, vectors);
      const auto rings = ring<kPath>(batch, origin);
      if constexpr (kPath == kLooped) {
        run_looped(strip, index, d, rings);
      } else {
        Op::Functor::choose(params_.scalars, [&](const auto& choice) {
          run_unrolled<kPath>(choice, strip, index, d, rings);
        });
      }
      strip.reducer.finish();
      if (index == Map::kStrips - 1) return;
      TORCHLASS_UNROLL
      for (int i = 0; i < d.kSize; ++i) {
        if (i % Map::Accumulators::kSize >= Map::kStripRegisters)
          d[i - Map::kStripRegisters] = d[i];
      }
    }
  }

  // Results wait in registers for their slot, unless the largest tiles' sources need those.
  template <Path kPath>
  TORCHLASS_DEVICE void run_unrolled(const auto& choice, Strip& strip, int index,
                                     const Accumulators& d, const auto& rings) const {
    constexpr bool kIsTight = kIsLargest && Traits::kSources > 1;
    constexpr int kCount = smaller(kRegisters, kIsTight     ? 8
                                               : kIsLargest ? 16 / Op::kAccumulators
                                                            : 32);
    TORCHLASS_UNROLL
    for (int i = 0; i < Traits::kSubtilesPerStrip; ++i) {
      const char* const from = has_sources<kPath>() ? rings.wait_for_sources() : nullptr;
      char* to = kIsTight ? rings.wait_for_store_slot() : nullptr;
      TORCHLASS_UNROLL
      for (int first = 0; first < kRegisters; first += kCount) {
        const int reg = i * kRegisters + first;
        Sources<kCount> sources{};
        if (has_sources<kPath>()) read<kPath>(sources, from, first, strip.lane);
        const auto run = warp::fixed_runs<Run<kCount>>(d, reg / kCount);
        const auto results = compute<kPath>(choice, strip, reg, run, sources);
        if (!kIsTight && first == 0) to = rings.wait_for_store_slot();
        stage(results, to, first, strip.lane);
      }
      rings.exchange(index, i, has_sources<kPath>());
    }
  }

  // A loop frees no accumulators as it goes, so a long functor gets only a few values at a time.
  TORCHLASS_DEVICE void run_looped(Strip& strip, int index, const Accumulators& d,
                                   const StagingRing<Traits>& rings) const {
    // More would spill.
    constexpr int kFew = kIsLargest ? 8 / Op::kAccumulators : 8;
    constexpr int kCount = smaller(kRegisters, !Op::Functor::kCheap ? kFew : kIsLargest ? 16 : 32);
    constexpr bool kMayBeBare = Op::Functor::kCheap && Op::Reductions::kSize == 0;
    const bool with_sources = has_sources<kLooped>();
    TORCHLASS_NO_UNROLL
    for (int i = 0; i < Traits::kSubtilesPerStrip; ++i) {
      const char* const from = with_sources ? rings.wait_for_sources() : nullptr;
      char* const to = rings.wait_for_store_slot();
      TORCHLASS_NO_UNROLL
      for (int first = 0; first < kRegisters; first += kCount) {
        const int reg = i * kRegisters + first;
        const auto run =
            warp::select_runs<Run<kCount>, 0, Map::kStripRegisters / kCount>(d, reg / kCount);
        // Otherwise every address is worked out before the loop, and spills.
        strip.lane = arch::lane_index();
        Results<kCount> results;
        if (kMayBeBare && !with_sources && !params_.has_vectors) {
          Op::Functor::choose(params_.scalars, [&](const auto& choice) {
            results = compute<kBare>(choice, strip, reg, run, {});
          });
        } else {
          Sources<kCount> sources{};
          if (with_sources) read<kLooped>(sources, from, first, strip.lane);
          Op::Functor::choose(params_.scalars, [&](const auto& choice) {
            results = compute<kLooped>(choice, strip, reg, run, sources);
          });
        }
        stage(results, to, first, strip.lane);
      }
      rings.exchange(index, i, with_sources);
    }
  }

  // Calls `body.operator()<Packed, index among loads, index among sources>()`.
  template <int kCount, class Body>
  static TORCHLASS_DEVICE void for_each_source(Body body) {
    Op::Loads::for_each([&]<class Load, int kIndex>() {
      if constexpr (Load::kKind == Kind::kSource) {
        using Packed = typename Traits::template Packed<typename Load::Element, kCount>;
        body.template operator()<Packed, kIndex, Op::count(Kind::kSource, kIndex)>();
      }
    });
  }

  template <Path kPath, int kCount>
  TORCHLASS_DEVICE void read(Sources<kCount>& sources, const char* slot, int first,
                             int lane) const {
    for_each_source<kCount>([&]<class Packed, int, int kSource>() {
      const int offset = params_.in.offsets[kSource];
      if (Traits::kSources == 1 || kPath == kWithAllSources || offset >= 0)
        Packed::read(sources[kSource], slot + (kSource ? offset : 0), first, lane);
    });
  }

  // `run` begins at the strip's register `first`.
  template <Path kPath, int kCount, class Choice>
  TORCHLASS_DEVICE Results<kCount> compute(const Choice& choice, Strip& strip, unsigned first,
                                           const Run<kCount>& run,
                                           const Sources<kCount>& sources) const {
    const unsigned first_col = 2 * first;
    Array<typename Op::template Inputs<4>, kCount / 4> inputs{};
    const auto spread = [&](int f) {
      strip.vectors.spread(inputs[f], first_col / 64, first_col % 64 + 8 * f, strip.lane);
    };
    // The shuffles go first, where there are registers for what they bring.
    constexpr bool kSpreadsLate = kPath == kLooped && kIsLargest && Op::Functor::kCheap;
    if (has_vectors<kPath>() && !kSpreadsLate) {
      TORCHLASS_UNROLL
      for (int f = 0; f < inputs.kSize; ++f) spread(f);
    }
    Results<kCount> packed;
    TORCHLASS_UNROLL
    for (int reg = 0; reg < kCount; reg += 4) {
      if (kSpreadsLate) spread(reg / 4);
      auto& in = inputs[reg / 4];
      TORCHLASS_UNROLL
      for (int i = 0; i < 4; ++i) {
        TORCHLASS_UNROLL
        for (int a = 0; a < Op::kAccumulators; ++a) in[a][i] = run[a][reg + i];
        for_each_source<kCount>([&]<class Packed, int kLoad, int kSource>() {
          in[Op::kAccumulators + kLoad][i] = Packed::get(sources[kSource], reg + i);
        });
      }
      const Place<4> place = place_of_fragment<Map, Traits::kTransposed>(
          strip.batch, strip.origin + Coord{0, int(first_col)}, strip.lane, reg);
      const auto results = Op::apply(choice, place, in);
      Op::Stores::for_each([&]<class Element, int kIndex>() {
        Traits::template Packed<Element, kCount>::put(packed[kIndex], reg, results[kIndex]);
      });
      strip.reducer.template add<kPath != kLooped>(place, results);
    }
    return packed;
  }

  template <int kCount>
  TORCHLASS_DEVICE void stage(const Results<kCount>& results, char* slot, int first,
                              int lane) const {
    Op::Stores::for_each([&]<class Element, int kIndex>() {
      const int offset = params_.out.offsets[kIndex];
      Traits::template Packed<Element, kCount>::write_if(offset >= 0, results[kIndex],
                                                         slot + (kIndex ? offset : 0), first, lane);
    });
  }

  const Params& params_;
  char* start_;
  arch::Mbarrier* full_;
  RingPositions now_;
};

}  // namespace torchlass::epilogue
