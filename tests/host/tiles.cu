// Swizzles, tile iterators and the unaligned paths.
#include <set>
#include <tuple>

#include "harness.h"
#include "torchlass/tile/shared_tile.h"
#include "torchlass/tile/tile_iterator.h"
#include "torchlass/tile/unaligned_chunk.h"
#include "torchlass/tile/unaligned_store.h"

using namespace torchlass;
using namespace torchlass::test;
using namespace torchlass::tile;

template <int kRows, int kCols>
void shared_tile_is_a_permutation() {
  using Layout = SharedTile<float16, kRows, kCols>;
  std::set<int> offsets;
  reference::for_each_coord(1, {kRows, kCols},
                            [&](int, Coord at) { offsets.insert(Layout::offset(at)); });
  CHECK(offsets.size() == kRows * kCols && *offsets.rbegin() == Layout::kBytes - 2);
}

void wide_swizzle_xors_the_chunk_with_the_row() {
  reference::for_each_coord(1, {16, 8}, [](int, Coord at) {
    CHECK(SharedTile<float16, 16, 64>::offset({at.row, at.col * 8}) ==
          at.row * 128 + (at.col ^ at.row % 8) * 16);
  });
}

// Global, to a ring of two shared stages, to global, over a band of three tiles that ends mid-tile.
template <int kRows, int kCols, int kThreads, Advance kAdvance>
void iterators_copy_a_band(int offset, int pad, bool transposed_source) {
  using Traits = TileTraits<kRows, kCols, kThreads>;
  using Layout = SharedTile<float16, kRows, kCols>;
  using GlobalLoad = TileLoadIterator<Traits, float16, kAdvance, Space::kGlobal>;
  using GlobalStore = TileStoreIterator<Traits, float16, kAdvance, Space::kGlobal>;
  const Coord step = kAdvance == Advance::kRow ? Coord{kRows, 0} : Coord{0, kCols};
  const Coord extent = Coord{kRows - 1, kCols - 3} + step + step;

  Matrix<float16> source(2, extent.transposed_if(transposed_source), offset, pad), copy(2, extent),
      expected(2, extent);
  reference::tensor_fill(source.view, pattern);
  const auto input = source.input().transposed_if(transposed_source);
  reference::tensor_copy(expected.view, input);
  const typename GlobalLoad::Params load_params(input);
  const typename GlobalStore::Params store_params(copy.view);
  CHECK(load_params.aligned == (offset == 0 && pad == 0 && !transposed_source));

  alignas(16) char ring[2 * Layout::kBytes];
  for (int batch = 0; batch < 2; ++batch) {
    for (int thread = 0; thread < kThreads; ++thread) {
      GlobalLoad load(load_params, batch, {}, thread);
      GlobalStore store(store_params, batch, {}, thread);
      TileStoreIterator<Traits, float16, Advance::kStage, Space::kShared, Layout> fill(
          {ring, Layout::kBytes, 2}, thread);
      TileLoadIterator<Traits, float16, Advance::kStage, Space::kShared, Layout> drain(
          {ring, Layout::kBytes, 2}, thread);
      for (int i = 0; i < 3; ++i, ++load, ++fill, ++drain, ++store) {
        tile::copy(load, fill);
        tile::copy(drain, store);
      }
    }
    // Stage 0 holds the last tile, with zeros and not NaNs past the edges.
    reference::for_each_coord(1, {kRows, kCols}, [&](int, Coord at) {
      const Coord global = at + step + step;
      const bool inside = global.row < extent.row && global.col < extent.col;
      CHECK(to_float(element_of<Layout, float16>(ring, at)) ==
            (inside ? to_float(input.at(batch, global)) : 0));
    });
  }
  CHECK(copy.same_storage(expected));
}

// The second tile of a row of them, which must leave the columns of its neighbours alone.
template <int kCols>
void unaligned_store_writes_exactly_its_tile(int cols, int offset, int pad) {
  using Layout = SharedTile<uint16_t, 16, kCols>;
  const Coord extent{15, cols}, origin{0, kCols};
  Matrix<float16> out(1, extent, offset, pad), expected(1, extent, offset, pad);
  alignas(16) char tile[Layout::kBytes];
  reference::for_each_coord(1, {16, kCols}, [&](int, Coord at) {
    const Coord global = origin + at;
    element_of<Layout, float16>(tile, at) = pattern(0, global);
    if (global.row < extent.row && global.col < cols)
      expected.view.at(0, global) = pattern(0, global);
  });
  for (int lane = 0; lane < kWarpSize; ++lane)
    store_unaligned<Layout>(out.view.as<void>().as<uint16_t>(), 0, origin, tile, lane);
  CHECK(out.same_storage(expected));
}

void unaligned_loads_read_a_row_and_pad_it_with_zeros(int cols, int offset) {
  Matrix<float16> row(1, {1, cols}, offset);
  reference::tensor_fill(row.view, pattern);
  for (int col = 0; col < cols; col += 8) {
    const auto bits = row.view.as<const void>().as<const uint16_t>();
    const UnalignedChunk loaded(UnalignedChunk::Source(bits), bits.ref.pointer(0, {0, col}),
                                smaller(cols - col, 8));
    const auto chunk = bit_cast<Array<float16, 8>>(loaded.shifted(1));
    for (int i = 0; i < 8; ++i)
      CHECK(to_float(chunk[i]) == (col + i < cols ? pattern(0, {0, col + i}) : 0));
  }
}

void tensor_copy_converts_the_common_coordinates() {
  Matrix<bfloat16> from(2, {7, 3});
  Matrix<float> to(1, {5, 9});
  reference::tensor_fill(from.view, pattern);
  reference::tensor_copy(to.view, from.input().transposed_if(true),
                         [](bfloat16 x) { return 2 * to_float(x); });
  reference::for_each_coord(1, {5, 9}, [&](int, Coord at) {
    const float value = to.view.at(0, at);
    CHECK(at.row < 3 && at.col < 7 ? value == 2 * pattern(0, {at.col, at.row}) : std::isnan(value));
  });
  CHECK(!reference::tensor_equals(to.view, Matrix<float>(1, {5, 9}).view));
}

int main() {
  shared_tile_is_a_permutation<8, 16>();
  shared_tile_is_a_permutation<64, 96>();
  shared_tile_is_a_permutation<64, 256>();
  wide_swizzle_xors_the_chunk_with_the_row();
  for (const auto [offset, pad, transposed] :
       {std::tuple{0, 0, false}, {3, 0, false}, {0, 1, false}, {0, 0, true}}) {
    iterators_copy_a_band<128, 32, 128, Advance::kCol>(offset, pad, transposed);
    iterators_copy_a_band<32, 128, 128, Advance::kRow>(offset, pad, transposed);
    iterators_copy_a_band<16, 64, 32, Advance::kCol>(offset, pad, transposed);
  }
  for (int offset = 0; offset < 16; ++offset) {
    for (int cols = 1; cols < 300; cols += 7) {
      for (const int pad : {1, 2}) {
        unaligned_store_writes_exactly_its_tile<16>(cols, offset, pad);
        unaligned_store_writes_exactly_its_tile<64>(cols, offset, pad);
      }
      unaligned_loads_read_a_row_and_pad_it_with_zeros(cols, offset);
    }
  }
  tensor_copy_converts_the_common_coordinates();
}
