// A packed weight's way from global memory to mma.sync's B, and the scheduler that slices its K.
#include <array>
#include <set>

#include "harness.h"
#include "torchlass/epilogue/window.h"
#include "torchlass/mainloop/packed_multistage.h"
#include "torchlass/scheduler/sliceable_segments.h"

using namespace torchlass;
using namespace torchlass::test;

template <class Tile_, int kStacked>
struct Config {
  using ElementA = bfloat16;
  using ElementB = uint8_t;
  using Tile = Tile_;
  using Warps = Shape<1, 4, 1>;
  static constexpr int kStages = 3, kSegmentsK = 1;
  struct Op {
    static constexpr int kAccumulators = kStacked;
  };
};

template <class Tile, int kStacked>
using Mainloop = mainloop::PackedMultistage<Config<Tile, kStacked>, 6, 2, epilogue::WholeOutput>;

template <int kBits>
uint32_t value_at(int part, int row, int k) {
  return (uint32_t((part * 4099 + row) * 1031 + k) * 2654435761u) >> (32 - kBits);
}

// Two batches, of which the second has `value_at`.
template <int kBits>
struct Weight {
  static constexpr int kRows = 300, kRowBytes = 512;
  std::vector<Chunk> storage;

  explicit Weight(int part) : storage(2 * kRows * kRowBytes / Chunk::kBytes) {
    auto* const bytes = reinterpret_cast<uint8_t*>(storage.data()) + kRows * kRowBytes;
    reference::for_each_coord(1, {kRows, kRowBytes * 8 / kBits}, [&](int, Coord at) {
      bytes[at.row * kRowBytes + at.col * kBits / 8] |= value_at<kBits>(part, at.row, at.col)
                                                        << at.col * kBits % 8;
    });
  }

  TensorView<const void> view() const {
    return {{storage.data(), {kRows * kRowBytes, kRowBytes, 1}}, {kRows, kRowBytes}, 2};
  }
};

// Each thread's copies, as the stream's iterators place them.
template <class M, int kBits>
std::vector<Chunk> filled_tile(Coord origin) {
  using Stream = typename M::template StreamB<kBits>;
  std::vector<Chunk> tile(M::kTilesB * M::kBytesB / Chunk::kBytes);
  for (int part = 0; part < M::kTilesB; ++part) {
    const Weight<kBits> weight(part);
    const auto params = Stream::lower(weight.view(), nullptr);
    char* const start = reinterpret_cast<char*>(tile.data()) + part * M::kBytesB;
    for (int thread = 0; thread < M::kThreads; ++thread) {
      const Coord in_units{origin.row, origin.col / Stream::kValuesInUnit};
      tile::copy(typename Stream::Load(params.load, 1, in_units, thread),
                 typename Stream::Store({start}, thread));
    }
  }
  return tile;
}

// The PTX manual gives a lane column `lane / 4` of B, and of K two neighbours in each eight.
template <class M, int kBits>
void lanes_get_the_mma_operand() {
  const Coord origin{M::Tile::kN, 2 * M::Tile::kK};
  const std::vector<Chunk> tile = filled_tile<M, kBits>(origin);
  reference::for_each_coord(M::kSlices, {4, kWarpSize}, [&](int slice, Coord thread) {
    const int lane = thread.col, first_row = thread.row * M::WarpShape::kN;
    // In the place of a decoder: the two values as they are, and the group that was asked for.
    const auto decoder_of = [](int row, int slice) {
      return [=](uint32_t first, uint32_t second, int in_quad) {
        const uint64_t eight = kBits == 4 ? first : uint64_t{second} << 32 | first;
        const uint32_t pair = eight >> 2 * kBits * in_quad & ((1 << 2 * kBits) - 1);
        return pair | row << 16 | slice << 24;
      };
    };
    const int own = M::template own_offset<kBits>({0, first_row}, lane);
    const auto b = M::template decode_slice<kBits>(reinterpret_cast<const char*>(tile.data()), own,
                                                   slice, lane, decoder_of);
    reference::for_each_coord(M::kTilesB, {M::WarpShape::kN / 8, 4}, [&](int part, Coord at) {
      const int column = at.row, substep = at.col / 2, reg = at.col % 2;
      const uint32_t found = b[substep][part][column / 2][column % 2 * 2 + reg];
      const int row = origin.row + first_row + 8 * column + lane / 4;
      const int k = origin.col + 32 * slice + 16 * substep + 8 * reg + 2 * (lane % 4);
      CHECK((found & 0xffff) ==
            (value_at<kBits>(part, row, k) | value_at<kBits>(part, row, k + 1) << kBits));
      const int own_row = found >> 16 & 0xff;
      CHECK(found >> 24 == slice && M::Rows::part_of(own_row) == part &&
            M::Rows::distance_of(own_row) == 8 * column);
    });
  });
  for (int chunk = 0; chunk < M::kSlices * kBits / 4; ++chunk) {
    CHECK(is_conflict_free([&](int row) {
      return M::template own_offset<kBits>({0, 0}, 4 * (row % 8)) ^ chunk * Chunk::kBytes;
    }));
  }
}

template <class M>
void each_sum_finds_the_lane_with_its_row() {
  constexpr int kEach = M::Map::Accumulators::kSize;
  reference::for_each_coord(1, {kWarpSize, M::Accumulators::kSize}, [](int, Coord at) {
    const auto [row, lane] = M::owner_of(at.row, at.col);
    CHECK(M::Rows::part_of(row) == at.col / kEach);
    CHECK(M::Rows::distance_of(row) + lane / 4 == M::Map::coord(at.row, at.col % kEach).col);
    // The kernel shuffles once for each row and each of a pair.
    CHECK(row == M::owner_of(0, at.col).row && lane == M::owner_of(at.row, at.col % 2).lane);
  });
}

template <class M>
void walk() {
  lanes_get_the_mma_operand<M, 4>();
  lanes_get_the_mma_operand<M, 8>();
  each_sum_finds_the_lane_with_its_row<M>();
}

// Every step of every tile is summed once, into its own segment and plane.
void tiles_are_segments_or_slices(std::vector<int> widths, int slices) {
  constexpr int kRows = 40, kSteps = 11;
  constexpr Coord kTile{16, 64};
  std::vector<gemm::Arguments> segments(widths.size());
  int tiles = 0;
  for (size_t i = 0; i < widths.size(); ++i) {
    segments[i].a.view.extent = {kRows, 128 * kSteps - 5};
    segments[i].b.view.extent = {widths[i], 64 * kSteps};
    if (i > 0) segments[i - 1].beside = &segments[i];
    tiles += ceil_div(kRows, kTile.row) * ceil_div(widths[i], kTile.col);
  }
  const scheduler::SliceableSegments<3> scheduler(segments[0], {.slices = slices}, kTile, 128,
                                                  false);
  CHECK(scheduler.units == tiles * slices);
  std::set<std::array<int, 4>> steps, planes;
  for (int unit = 0; unit < scheduler.units; ++unit) {
    const scheduler::WorkTile work = scheduler.work(unit, {});
    const int segment = scheduler.segment_of(work.output_plane);
    const int plane = scheduler.batch_of(work.output_plane);
    const auto [row, col] = work.origin;
    CHECK(work.batch == 0 && plane < slices && row < kRows && col < widths.at(segment));
    CHECK(planes.insert({segment, row, col, plane}).second);
    for (int step = work.first_step; step < work.first_step + work.steps; ++step)
      CHECK(step < kSteps && steps.insert({segment, row, col, step}).second);
  }
  CHECK(int(steps.size()) == tiles * kSteps);
}

int main() {
  walk<Mainloop<Shape<16, 64, 128>, 1>>();
  walk<Mainloop<Shape<64, 128, 64>, 1>>();
  walk<Mainloop<Shape<32, 128, 64>, 1>>();
  walk<Mainloop<Shape<32, 128, 64>, 2>>();
  tiles_are_segments_or_slices({200, 72, 130}, 1);
  for (const int slices : {1, 2, 7}) tiles_are_segments_or_slices({200}, slices);
}
