#pragma once

#include "torchlass/mainloop/packed_slices.h"
#include "torchlass/mainloop/tiling.h"
#include "torchlass/tile/packed_loader.h"

namespace torchlass::mainloop {

// For a packed weight, which is swapped in as the tensor cores' A and decoded in registers. A step
// is two or four slices, each within one group.
//
// The narrowest tile uses mma.sync, which is quicker there and keeps its sums in the same
// registers.
template <class Config>
struct Unpacking : Tiling<Config, arch::Wgmma<typename Config::ElementB, Config::Tile::kN>, 1,
                          Loaders<tile::PackedLoader>> {
  using T = typename Unpacking::Tiling;
  using Element = typename Config::ElementB;
  using Map = typename T::Mma::Map;
  using Decoder = warp::PairDecoder<Element>;
  static constexpr bool kTakesTurns = false, kUsesWarps = Config::Tile::kN <= 16;
  static constexpr int kSlice = 32, kSlices = Config::Tile::kK / kSlice, kStrips = Map::kStrips;
  static constexpr int kProducerRegisters = T::Accumulators::kSize < 96 ? 56 : 40;
  static_assert(T::kSwap && !T::kPingPong && (kSlices == 2 || kSlices == 4) && kStrips <= 2);

  struct Params : T::Params {
    Decoder decoder;
    PackedOperands<Element, T::kStacked> in_memory;

    Params() = default;
    Params(const gemm::Arguments& args, const gemm::Schedule& schedule, Coord cluster)
        : T::Params(args, schedule, cluster), decoder(args.b.packing.format), in_memory(args) {}
  };

  // Every segment along N has the first's format and groups.
  static TORCHLASS_DEVICE void multiply(typename T::Accumulators& d, const Params& params,
                                        typename T::Ring ring, Cursor& cursor, int steps, int warp,
                                        Consumer auto& consumer) {
    Slices::template with_groups<Element, !kUsesWarps>(
        params.a, consumer.tile().operands.a,
        [&]<class Groups>() { run<Groups>(d, params, ring, cursor, steps, warp, consumer); });
  }

  static TORCHLASS_DEVICE void mend(auto& sums, const Params& params, const auto&,
                                    const auto& target) {
    params.in_memory.template recompute<typename T::OutputMap, true, typename Config::Window>(
        sums, params.a, target.batch, target.origin);
  }

 private:
  using TileB = typename T::LoaderB::template Tile<Major::kK>;
  using Rows = OwnRows<Map, T::kStacked, kSlice, kSlices>;
  using Slices = PackedSlices<Rows, typename T::LoaderA::Layout>;

  // With wgmma. Two sets of registers take turns, so that one is decoded while the tensor cores
  // read the other. It calls `release` when the previous step is over.
  template <class Groups, int kBits = Groups::kBits>
  static TORCHLASS_DEVICE void step_in_warpgroup(typename T::Accumulators& d, const char* stage,
                                                 int own, int in_quad, const auto& decoder_of,
                                                 auto release) {
    // A piece is a slice of one strip. A set of registers holds as many as there is room for.
    constexpr bool kHasRoom = T::kConsumers > 1 || Groups::kIsLean;
    constexpr int kPieces = T::Accumulators::kSize < 96 && kHasRoom ? 2 : 1;
    constexpr bool kReadsAhead =
        Groups::kIsLean && kStrips == 1 && (T::kConsumers > 1 || kBits == 4);
    const warp::Descriptor<TileB> b(arch::shared_address(stage) + T::LoaderA::kBytes);
    // Each piece has two rows, and those of two sets may be in registers.
    Array<uint32_t, kBits> words[2 * kSlices * kStrips];
    const auto read_set = [&](int first) {
      TORCHLASS_UNROLL
      for (int i = 2 * first; i < 2 * smaller(first + kPieces, kSlices * kStrips); ++i)
        words[i] = Slices::template read<kBits>(stage, own, i % Rows::kCount, i / Rows::kCount);
    };
    if (kReadsAhead) read_set(0);
    TORCHLASS_UNROLL
    for (int first = 0; first < kSlices * kStrips; first += kPieces) {
      read_set(first + kReadsAhead * kPieces);
      // A piece is two instructions' registers, of which a row has every other one.
      Array<uint32_t, 8 * kPieces> a;
      TORCHLASS_UNROLL
      for (int i = 0; i < 2 * kPieces; ++i) {
        const int at = 2 * first + i;
        const auto decode = decoder_of(at % Rows::kCount, at / Rows::kCount);
        TORCHLASS_UNROLL
        for (int j = 0; j < 4; ++j)
          a[i / 2 * 8 + 2 * j + i % 2] = Slices::pair(decode, words[at], j, in_quad);
      }
      arch::pin_registers(a);
      arch::wgmma_fence();
      TORCHLASS_UNROLL
      for (int i = 0; i < 2 * kPieces; ++i) {
        const int piece = first + i / 2;
        T::Policy::Operator::mma_from_registers(
            &d[piece % kStrips * Map::kStripRegisters], &a[4 * i],
            b.at(0, piece / kStrips * kSlice + i % 2 * 16), true);
      }
      arch::wgmma_commit();
      arch::wgmma_wait<1>();
      if (first == 0) release();
    }
  }

  // With mma.sync, which lets a lane have any part of K. So it reads just one slice of each row,
  // and the input's chunks that meet it. Half the lanes start in its middle, to be on other banks.
  template <int kBits>
  static TORCHLASS_DEVICE void step_in_warp(typename T::Accumulators& d,
                                            typename T::Accumulators& odd, const char* stage,
                                            int own, int lane, const auto& decoder_of) {
    static_assert(kSlices == 4);
    const int slice = lane % 4, start = slice & 2;
    const int input = TileB::offset({lane / 4, slice * kSlice + start * Chunk::kElements});
    Array<uint32_t, kBits> words[Rows::kCount];
    TORCHLASS_UNROLL
    for (int row = 0; row < Rows::kCount; ++row) {
      const auto stored = Slices::template read<kBits>(
          stage, kBits == 8 ? own ^ start / 2 * Chunk::kBytes : own, row, slice);
      TORCHLASS_UNROLL
      for (int i = 0; i < kBits; ++i)
        words[row][i] = kBits == 4 && start ? stored[i ^ 2] : stored[i];
    }
    TORCHLASS_UNROLL
    for (int part = 0; part < 4; ++part) {
      // Two instructions' registers for each strip, of which a row has every other one.
      uint32_t a[kStrips][8];
      TORCHLASS_UNROLL
      for (int row = 0; row < Rows::kCount; ++row) {
        const auto decode = decoder_of(row, 0);
        TORCHLASS_UNROLL
        for (int i = 0; i < 4; ++i)
          a[row / 2][2 * i + row % 2] = Slices::pair(decode, words[row], part, i);
      }
      TORCHLASS_UNROLL
      for (int token = 0; token < Config::Tile::kN; token += 8) {
        const Chunk b =
            *reinterpret_cast<const Chunk*>(stage + T::LoaderA::kBytes + TileB::offset({token, 0}) +
                                            (input ^ part * Chunk::kBytes));
        TORCHLASS_UNROLL
        for (int strip = 0; strip < kStrips; ++strip) {
          const int at = strip * Map::kStripRegisters + token / 2;
          arch::MmaSync<Element>::mma(&d[at], a[strip], b.words);
          arch::MmaSync<Element>::mma(&odd[at], a[strip] + 4, b.words + 2);
        }
      }
    }
  }

  template <class Groups, int kBits = Groups::kBits>
  static TORCHLASS_DEVICE void run(typename T::Accumulators& d, const Params& params,
                                   typename T::Ring ring, Cursor& cursor, int steps, int warp,
                                   Consumer auto& consumer) {
    const int lane = arch::lane_index(), in_quad = lane % 4;
    const int row = T::first_row(warp) + warp % arch::kWarpgroupWarps * Map::kStripRows + lane / 4;
    const int own = T::LoaderA::Layout::template offset<kBits>(0, row);
    const auto target = consumer.tile().target;
    Groups groups(consumer.tile().operands.a, Config::Window::vector_plane(target.batch),
                  target.origin.row + lane / 4, consumer.tile().first_step);
    consumer.prepare_epilogue();
    const int release_to = consumer.rank_to_release();
    int previous = -1;
    typename Slices::template Faults<Groups> faults(params.a.packings[0]);
    d = {};
    // With few sums, every other mma.sync adds to these, so that it need not wait for the last.
    constexpr bool kHasFewSums = T::Accumulators::kSize <= 8;
    typename T::Accumulators odd{};
    TORCHLASS_NO_UNROLL
    do {
      const auto decoder_of = groups.next(params.decoder, steps > 1);
      ring.wait_full(cursor);
      const char* const stage = ring.stage(cursor);
      faults.look(stage, own, in_quad);
      const auto release = [&] {
        if (previous >= 0) ring.release(previous, release_to);
      };
      if constexpr (kUsesWarps) {
        release();
        step_in_warp<kBits>(d, kHasFewSums ? odd : d, stage, own, lane, decoder_of);
      } else {
        step_in_warpgroup<Groups>(d, stage, own, in_quad, decoder_of, release);
      }
      previous = cursor.stage;
      ring.advance(cursor);
    } while (--steps > 0);
    faults.share_in_quad();
    if constexpr (kUsesWarps) {
      TORCHLASS_UNROLL
      for (int i = 0; i < d.kSize * kHasFewSums; ++i) d[i] += odd[i];
    } else {
      arch::wgmma_wait<0>();
    }
    arch::pin_registers<T::Accumulators::kSize>(&d[0]);
    ring.release(previous, release_to);
    TORCHLASS_UNROLL
    for (int i = 0; i < d.kSize; ++i) {
      const int of_row = i / Map::kStripRegisters * 2 + i / 2 % 2;
      d[i] *= faults.factor(groups, of_row);
    }
    arch::pin_registers<T::Accumulators::kSize>(&d[0]);
  }
};

}  // namespace torchlass::mainloop
