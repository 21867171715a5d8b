// The driver that goes from registers to global memory with no staging.
#pragma once

#include "torchlass/epilogue/partitions.h"
#include "torchlass/epilogue/reducer.h"
#include "torchlass/warp/policy.h"

namespace torchlass::epilogue {

// Runs an Op at given coordinates, with one access for each element.
template <class Op>
struct DirectOutput : Tensors<Op> {
  template <int kSize>
  using Inputs = typename Op::template Inputs<kSize>;
  // Nothing to load, and any two neighbours in a row can leave in one store.
  bool bare_pairs = false;

  DirectOutput() = default;
  explicit DirectOutput(const Arguments& args) : Tensors<Op>(args) {
    bare_pairs = !this->has_sources && !this->has_vectors && args.extent.col % 2 == 0;
    Op::Stores::for_each([&]<class Element, int kIndex>() {
      const auto& ref = this->stores[kIndex];
      if (ref) bare_pairs &= ref.rows_aligned_to(2, sizeof(Element));
    });
  }

  // `in` comes with its accumulators, and zeros for the loads.
  template <bool kBarePairs = false, int kSize>
  TORCHLASS_HOST_DEVICE auto run(const Place<kSize>& place, Inputs<kSize> in) const {
    Op::Loads::for_each([&]<class Load, int kIndex>() {
      const auto ref = this->loads[kIndex].template as<const typename Load::Element>();
      TORCHLASS_UNROLL
      for (int i = 0; i < kSize && !kBarePairs; ++i) {
        if (ref && this->contains(place.at[i]))
          in[Op::kAccumulators + kIndex][i] = to_word(*ref.pointer(place.batch, place.at[i]));
      }
    });
    const auto results = Op::evaluate(this->scalars, place, in);
    Op::Stores::for_each([&]<class Element, int kIndex>() {
      using Convert = Numeric<Element>;
      const auto ref = this->stores[kIndex].template as<Element>();
      TORCHLASS_UNROLL
      for (int i = 0; i < kSize; i += 1 + kBarePairs) {
        if (!ref || !this->contains(place.at[i])) continue;
        Element* const to = ref.pointer(place.batch, {place.at[i].row, 0}) + place.at[i].col;
        if constexpr (kBarePairs) {
          *reinterpret_cast<typename Convert::Pair*>(to) =
              Convert::pack(results[kIndex][i], results[kIndex][i + 1]);
        } else {
          *to = Convert::round(results[kIndex][i]);
        }
      }
    });
    return results;
  }
};

// `kTransposed`: the accumulators hold the output's transpose. `kPartitionsK`: that many groups of
// `kWarps` warps each summed a part of K for the same tile, and the first group writes the total.
template <class Op, class Map, bool kTransposed, int kWarps = 1, int kPartitionsK = 1>
class DirectEpilogueTensorOp {
 public:
  using Accumulators = Array<float, Op::kAccumulators * Map::Accumulators::kSize>;
  using Partial = PartialSums<Accumulators>;
  static constexpr int kSharedBytes = (kPartitionsK - 1) * kWarps * sizeof(Partial);

  struct Params : DirectOutput<Op> {
    Params() = default;
    explicit Params(const Arguments& args, StagingSlots = {}, int = 0) : DirectOutput<Op>(args) {}
  };

  TORCHLASS_HOST_DEVICE DirectEpilogueTensorOp(const Params& params, char* shared, int warp)
      : params_(params),
        partials_(reinterpret_cast<Partial*>(shared) + warp % kWarps * (kPartitionsK - 1)),
        partition_(kPartitionsK > 1 ? warp / kWarps : 0) {}

  TORCHLASS_DEVICE void run_alone(Accumulators& d, int batch, Coord origin) const {
    const int lane = arch::lane_index();
    if constexpr (kPartitionsK > 1) {
      deposit(d, lane);
      __syncthreads();
    }
    store(d, batch, origin, lane);
  }

  TORCHLASS_HOST_DEVICE void deposit(const Accumulators& d, int lane) const {
    if (partition_ > 0) partials_[partition_ - 1].deposit(d, lane);
  }

  TORCHLASS_HOST_DEVICE void store(Accumulators& d, int batch, Coord origin, int lane) const {
    if (partition_ > 0) return;
    TORCHLASS_UNROLL
    for (int i = 0; i < kPartitionsK - 1; ++i) partials_[i].add_to(d, lane);
    if constexpr (Op::Functor::kCheap && !kTransposed) {
      constexpr int kRun = power_of_two_factor(Map::kStripRegisters, 16);
      if (params_.bare_pairs) return store_runs<kRun, true>(d, batch, origin, lane);
    }
    store_runs<4, false>(d, batch, origin, lane);
  }

 private:
  template <int kRun, bool kBarePairs>
  TORCHLASS_HOST_DEVICE void store_runs(const Accumulators& d, int batch, Coord origin,
                                        int lane) const {
    constexpr int kRuns = Map::kStripRegisters / kRun;
    TORCHLASS_NO_UNROLL
    for (int strip = 0; strip < Map::kStrips; ++strip, origin.row += Map::kStripDelta) {
      Reducer<Op, Map, kTransposed> reducer(params_, batch, origin, lane);
      TORCHLASS_NO_UNROLL
      for (int index = 0; index < kRuns; ++index) {
        const auto runs = warp::select_runs<Array<Array<float, kRun>, Op::kAccumulators>>(
            d, strip * kRuns + index);
        const Coord first = origin + Coord{0, 2 * kRun * index};
        TORCHLASS_UNROLL
        for (int reg = 0; reg < kRun; reg += 4) {
          typename Op::template Inputs<4> in{};
          TORCHLASS_UNROLL
          for (int i = 0; i < 4 * Op::kAccumulators; ++i)
            in[i / 4][i % 4] = runs[i / 4][reg + i % 4];
          const Place<4> place = place_of_fragment<Map, kTransposed>(batch, first, lane, reg);
          reducer.add(place, params_.template run<kBarePairs>(place, in));
        }
      }
      reducer.finish();
    }
  }

  const Params& params_;
  Partial* partials_;
  int partition_;
};

}  // namespace torchlass::epilogue
