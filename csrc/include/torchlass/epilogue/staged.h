// The epilogue that passes 16-bit results through shared memory, to write whole lines.
//
// Each warp works alone on a ring of slots, so nothing here waits for another warp. Sources arrive
// in a slot ahead of time, the functor's results replace them, and the slot leaves by TMA or by
// tile iterators while the next one is computed.
#pragma once

#include "torchlass/arch/tma.h"
#include "torchlass/epilogue/staged_traits.h"
#include "torchlass/epilogue/vector_fragment.h"
#include "torchlass/tile/realigning_store.h"
#include "torchlass/tile/tensor_map.h"
#include "torchlass/warp/policy.h"

namespace torchlass::epilogue {

template <class Traits>
class StagedEpilogue {
  using Element = typename Traits::Element;
  using OutputOp = typename Traits::OutputOp;
  using Map = typename Traits::Map;
  using Layout = typename Traits::Layout;
  using Matrices = arch::Matrices<Traits::kMatrices>;
  static constexpr int kSlots = Traits::kSlots;
  static constexpr bool kTransposed = Traits::kTransposed;
  static_assert(kSlots >= 2 && (Traits::kUseTma || !kTransposed));

 public:
  using Accumulators = typename Map::Accumulators;

  struct Params {
    Array<CUtensorMap, OutputOp::kOutputs> map;
    Array<typename Traits::GlobalStoreOutput::Params, OutputOp::kOutputs> destination;
    Array<typename Traits::GlobalLoadSource::Params, OutputOp::kSources> source;
    Array<VectorView<Element>, OutputOp::kVectors> vector;
    typename OutputOp::Params output_op;
    typename Traits::ConvertOp::Params convert_op;
    bool has_inputs = false, has_sources = false, by_tma = false;

    Params() = default;
    explicit Params(const Arguments& args)
        : output_op(args.scalars),
          has_inputs(args.has_inputs<OutputOp>()),
          by_tma(Traits::kUseTma && args.extent.col % Chunk::kElements == 0) {
      for (int i = 0; i < OutputOp::kOutputs; ++i) {
        destination[i] =
            typename Traits::GlobalStoreOutput::Params(args.view<Element>(args.outputs[i]));
        if (args.outputs[i]) by_tma &= destination[i].aligned;
      }
      for (int i = 0; by_tma && i < OutputOp::kOutputs; ++i) {
        if (!args.outputs[i]) continue;
        map[i] = tile::make_tensor_map<Layout>(args.view<Element>(args.outputs[i]), Layout::kRows);
      }
      for (int i = 0; i < OutputOp::kSources; ++i) {
        source[i] =
            typename Traits::GlobalLoadSource::Params(args.view<const Element>(args.sources[i]));
        has_sources |= bool(args.sources[i]);
      }
      for (int i = 0; i < OutputOp::kVectors; ++i) {
        const auto ref = args.vectors[i].as<const Element>();
        vector[i] = {ref.data, ref.stride.col, args.extent.col};
      }
    }
  };

  TORCHLASS_DEVICE StagedEpilogue(const Params& params, char* shared, int warp)
      : params_(params), ring_(shared + warp * Traits::kWarpBytes) {}

  TORCHLASS_DEVICE void prefetch_tensor_maps() const {
    TORCHLASS_UNROLL
    for (int o = 0; o < OutputOp::kOutputs; ++o) {
      if (params_.by_tma && params_.destination[o].ref) arch::prefetch_tensor_map(params_.map[o]);
    }
  }

  // Brings a tile's inputs nearer while its main loop runs.
  TORCHLASS_DEVICE void prefetch(int batch, Coord origin) const {
    if (!params_.has_inputs) return;
    const int lane = arch::lane_index();
    TORCHLASS_UNROLL
    for (int i = 0; i < OutputOp::kVectors; ++i) {
      params_.vector[i].prefetch(origin.transposed_if(kTransposed).col,
                                 kTransposed ? Map::kStrips * Map::kStripDelta : Map::kCols, lane);
    }
    TORCHLASS_UNROLL
    for (int i = 0; i < OutputOp::kSources; ++i) {
      const auto& source = params_.source[i];
      if (!source.ref) continue;
      TORCHLASS_NO_UNROLL
      for (int iteration = 0; iteration < Traits::kIterations; ++iteration) {
        const Coord at = Traits::subtile_origin(origin, iteration) + Coord{lane, 0};
        if (lane < Layout::kRows && at.row < source.extent.row && at.col < source.extent.col) {
          arch::prefetch_l2(source.ref.pointer(batch, at));
        }
      }
    }
  }

  TORCHLASS_DEVICE void operator()(const Accumulators& d, int batch, Coord origin) {
    const int lane = arch::lane_index();
    constexpr bool kUnroll = Traits::kUseTma && OutputOp::kCheap;
    if (!kUnroll || !can_defer()) {
      run_looped(d, batch, origin, lane);
    } else if constexpr (kUnroll) {
      run_unrolled(d, batch, origin);
    }
    first_slot_ = (first_slot_ + Traits::kIterations) % kSlots;
  }

  // A finished tile, rounded and held in half as many registers, that has yet to be stored. When
  // all SMs end a tile together, their stores outrun the memory system. With a backlog the next
  // main loop starts at once, and the stores trickle out beneath it.
  struct Backlog {
    Array<Array<Matrices, Traits::kBlocks>, Traits::kIterations> subtiles;
    Coord origin;
    int batch, left = 0;
  };

  TORCHLASS_DEVICE bool can_defer() const { return params_.by_tma && !params_.has_sources; }

  TORCHLASS_DEVICE Backlog defer(const Accumulators& d, int batch, Coord origin) const {
    static_assert(OutputOp::kOutputs == 1);
    Backlog backlog{.origin = origin, .batch = batch, .left = Traits::kIterations};
    for_each_subtile(origin, [&]<bool kWithVectors>(int i, Coord at) {
      compute<kWithVectors, false>(
          &d[i * Traits::kRegisters], nullptr, at, arch::lane_index(),
          [&](int, int block, const Matrices& pairs) { backlog.subtiles[i][block] = pairs; });
    });
    return backlog;
  }

  TORCHLASS_DEVICE void store_next(Backlog& backlog) {
    const int next = Traits::kIterations - backlog.left--, lane = arch::lane_index();
    wait_for_stores<kSlots - 1>();
    TORCHLASS_UNROLL
    for (int i = 0; i < Traits::kIterations; ++i) {
      if (i != next) continue;
      TORCHLASS_UNROLL
      for (int block = 0; block < Traits::kBlocks; ++block) {
        stage(backlog.subtiles[i][block], slot(0), block, lane);
      }
    }
    store_by_tma(slot(0), backlog.batch, Traits::subtile_origin(backlog.origin, next));
    first_slot_ = (first_slot_ + 1) % kSlots;
  }

  // Shared memory must outlive the stores that read it.
  TORCHLASS_DEVICE void finish() const { wait_for_stores<0>(); }

 private:
  // Unrolled twice over: with vectors to read, and without.
  template <class Body>
  TORCHLASS_DEVICE void for_each_subtile(Coord origin, Body body) const {
    const auto unrolled = [&]<bool kWithVectors>() {
      TORCHLASS_UNROLL
      for (int i = 0; i < Traits::kIterations; ++i) {
        body.template operator()<kWithVectors>(i, Traits::subtile_origin(origin, i));
      }
    };
    params_.has_inputs ? unrolled.template operator()<true>()
                       : unrolled.template operator()<false>();
  }

  // The commonest case, in which the tensor cores may be waiting for every instruction.
  TORCHLASS_DEVICE void run_unrolled(const Accumulators& d, int batch, Coord origin) const {
    for_each_subtile(origin, [&]<bool kWithVectors>(int i, Coord at) {
      wait_for_stores<kSlots - 1>();
      compute_in_slot<kWithVectors, false>(&d[i * Traits::kRegisters], slot(i), at,
                                           arch::lane_index());
      store_by_tma(slot(i), batch, at);
    });
  }

  TORCHLASS_DEVICE void run_looped(const Accumulators& d, int batch, Coord origin, int lane) const {
    constexpr int kLookahead = kSlots - 1;
    // Negative iterations only start loading sources.
    TORCHLASS_NO_UNROLL
    for (int i = params_.has_sources ? -kLookahead : 0; i < Traits::kIterations; ++i) {
      if (i >= 0) {
        const Coord at = Traits::subtile_origin(origin, i);
        Array<float, Traits::kRegisters> run;
        warp::select_run(d, i, run);
        wait_for_stores<kLookahead>();
        if (params_.has_inputs) {
          compute_in_slot<true, true>(&run[0], slot(i), at, lane);
        } else {
          compute_in_slot<false, false>(&run[0], slot(i), at, lane);
        }
        store(i, batch, at, lane);
      }
      if (params_.has_sources) {
        wait_for_stores<1>();
        const int next = i + kLookahead;
        if (next < Traits::kIterations) {
          load_sources(slot(next), batch, Traits::subtile_origin(origin, next), lane);
        }
        arch::cp_async_commit();
        arch::cp_async_wait<kLookahead - 1>();
      }
    }
  }

  TORCHLASS_DEVICE char* slot(unsigned iteration) const {
    return ring_ + (first_slot_ + iteration) % kSlots * Traits::kSlotBytes;
  }

  template <int kPending>
  TORCHLASS_DEVICE void wait_for_stores() const {
    if constexpr (Traits::kUseTma) arch::tma_store_wait<kPending>();
    __syncwarp();
  }

  TORCHLASS_DEVICE void load_sources(char* slot, int batch, Coord at, int lane) const {
    if (!Traits::Tile::active(lane)) return;
    TORCHLASS_UNROLL
    for (int i = 0; i < OutputOp::kSources; ++i) {
      if (!params_.source[i].ref) continue;
      const typename Traits::GlobalLoadSource from(params_.source[i], batch, at, lane);
      const typename Traits::SharedStoreSource to({slot + i * Layout::kBytes}, lane);
      if (params_.source[i].aligned) {
        tile::copy_async(from, to);
      } else {
        TORCHLASS_NO_UNROLL
        for (int access = 0; access < Traits::Tile::kAccesses; ++access)
          to.store(access, from.load(access));
      }
    }
  }

  template <bool kWithVectors, bool kWithSources>
  TORCHLASS_DEVICE void compute_in_slot(const float* run, char* slot, Coord at, int lane) const {
    compute<kWithVectors, kWithSources>(
        run, slot, at, lane, [&](int output, int block, const Matrices& pairs) {
          if (output == 0 || params_.destination[output].ref)
            stage(pairs, slot + output * Layout::kBytes, block, lane);
        });
  }

  template <bool kWithVectors, bool kWithSources, class Sink>
  TORCHLASS_DEVICE void compute(const float* run, const char* slot, Coord at, int lane,
                                Sink sink) const {
    constexpr int kVectors = kWithVectors ? OutputOp::kVectors : 0;
    constexpr int kSources = kWithSources ? OutputOp::kSources : 0;
    const OutputOp output_op{params_.output_op};
    const typename Traits::ConvertOp convert{params_.convert_op};

    Array<VectorFragment<Element, !kTransposed>, kVectors> vectors;
    TORCHLASS_UNROLL
    for (int v = 0; v < kVectors; ++v) vectors[v].load(params_.vector[v], at.col, lane);

    TORCHLASS_UNROLL
    for (int block = 0; block < Traits::kBlocks; ++block) {
      Array<Inputs<OutputOp>, Traits::kBlockRegisters> in;
      TORCHLASS_UNROLL
      for (int r = 0; r < in.kSize; ++r) in[r].accumulator = run[block * in.kSize + r];
      TORCHLASS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        TORCHLASS_UNROLL
        for (int first = 0; first < in.kSize; first += 4) {
          const auto values = vectors[v].values((block * in.kSize + first) / 4, lane);
          TORCHLASS_UNROLL
          for (int r = 0; r < 4; ++r) in[first + r].vector[v] = values[r];
        }
      }
      TORCHLASS_UNROLL
      for (int s = 0; s < kSources; ++s) {
        Matrices pairs{};
        if (params_.source[s].ref) {
          pairs = arch::ldmatrix<Traits::kMatrices, kTransposed>(
              slot + s * Layout::kBytes + Traits::matrix_row_offset(block, lane));
        }
        TORCHLASS_UNROLL
        for (int r = 0; r < in.kSize; ++r)
          in[r].source[s] = Numeric<Element>::unpack(pairs[r / 2], r % 2);
      }

      Array<Matrices, OutputOp::kOutputs> out;
      TORCHLASS_UNROLL
      for (int j = 0; j < Traits::kMatrices; ++j) {
        const auto low = output_op(in[2 * j]), high = output_op(in[2 * j + 1]);
        TORCHLASS_UNROLL
        for (int o = 0; o < OutputOp::kOutputs; ++o) out[o][j] = convert(low[o], high[o]);
      }
      TORCHLASS_UNROLL
      for (int o = 0; o < OutputOp::kOutputs; ++o) sink(o, block, out[o]);
    }
  }

  static TORCHLASS_DEVICE void stage(const Matrices& pairs, char* buffer, int block, int lane) {
    if constexpr (Traits::kUseTma) {
      arch::stmatrix<Traits::kMatrices, kTransposed>(
          buffer + Traits::matrix_row_offset(block, lane), pairs);
    } else {
      TORCHLASS_UNROLL
      for (int j = 0; j < Traits::kMatrices; ++j) {
        *reinterpret_cast<uint32_t*>(buffer + Traits::pair_offset(block, j, lane)) = pairs[j];
      }
    }
  }

  TORCHLASS_DEVICE void store(int iteration, int batch, Coord at, int lane) const {
    if constexpr (Traits::kUseTma) {
      if (params_.by_tma) return store_by_tma(slot(iteration), batch, at);
    }
    __syncwarp();
    if (!Traits::Tile::active(lane)) return;
    TORCHLASS_NO_UNROLL
    for (int o = 0; o < OutputOp::kOutputs; ++o) {
      const auto& destination = params_.destination[o];
      char* buffer = slot(iteration) + o * Layout::kBytes;
      if (!destination.ref) continue;
      if (!Traits::kUseTma && destination.aligned) {
        tile::copy(typename Traits::SharedLoadOutput({buffer}, lane),
                   typename Traits::GlobalStoreOutput(destination, batch, at, lane));
      } else {
        // Transposed subtiles lie below each other, so each is a strip of its own.
        constexpr int kPerStrip = kTransposed ? 1 : Traits::kIterationsPerStrip;
        tile::store_realigned<typename Traits::Tile, Layout>(
            TensorView<Element>{destination.ref, destination.extent}, batch, at,
            iteration % kPerStrip, kPerStrip, slot(iteration + kSlots - 1) + o * Layout::kBytes,
            buffer, lane);
      }
    }
  }

  TORCHLASS_DEVICE void store_by_tma(char* slot, int batch, Coord at) const {
    arch::fence_async_proxy();
    __syncwarp();
    if (!arch::elect_one()) return;
    TORCHLASS_UNROLL
    for (int o = 0; o < OutputOp::kOutputs; ++o) {
      if (o == 0 || params_.destination[o].ref)
        arch::tma_store(params_.map[o], batch, at, slot + o * Layout::kBytes);
    }
    arch::tma_store_commit();
  }

  const Params& params_;
  char* ring_;
  unsigned first_slot_ = 0;
};

}  // namespace torchlass::epilogue
