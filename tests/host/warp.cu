// Fragment maps, ldmatrix addresses and wgmma descriptors, against the PTX manual's formulas.
#include "harness.h"
#include "torchlass/tile/shared_tile.h"
#include "torchlass/warp/mma_tensor_op.h"

using namespace torchlass;
using namespace torchlass::test;

using SyncMma =
    warp::MmaTensorOp<Shape<64, 64, 32>, warp::MmaTensorOpPolicy<arch::MmaSync<float16>>>;
using GroupMma = warp::MmaTensorOp<Shape<32, 192, 64>,
                                   warp::MmaTensorOpPolicy<arch::Wgmma<float16, 192>, Shape<4, 1>>>;

template <class Map>
void fragment_map_is_the_hardwares(int strips, int rows_between_strips, int cols) {
  CHECK(Map::Accumulators::kSize == strips * cols / 2);
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int strip = 0; strip < strips; ++strip) {
      for (int i = 0; i < cols / 2; ++i) {
        const Coord expected{strip * rows_between_strips + lane / 4 + 8 * (i / 2 % 2),
                             8 * (i / 4) + 2 * (lane % 4) + i % 2};
        CHECK(Map::coord(lane, strip * cols / 2 + i) == expected);
      }
    }
  }
}

template <int kExtent, int kDepth, Major kMajor, bool kIsA>
void ldmatrix_delivers_the_mma_operands() {
  using Tile = tile::OperandTile<float16, kExtent, kDepth, kMajor>;
  reference::for_each_coord(1, {kExtent / 16, kDepth / 16}, [](int, Coord block) {
    const int mn = 16 * block.row, k = 16 * block.col;
    // Each warp has 32 by 32.
    const auto row_offset = [&](int lane) {
      const int first = SyncMma::matrix_row_offset<Tile, kIsA>(mn / 32 * 32, k / 32 * 32, lane);
      return SyncMma::further_row_offset<Tile>(first, mn % 32, k % 32);
    };
    CHECK(is_conflict_free(row_offset));
    reference::for_each_coord(kWarpSize, {4, 2}, [&](int lane, Coord part) {
      const int reg = part.row, half = part.col;
      const int want_mn = mn + lane / 4 + 8 * (kIsA ? reg % 2 : reg / 2);
      const int want_k = k + 2 * (lane % 4) + half + 8 * (kIsA ? reg / 2 : reg % 2);
      CHECK(matrix_element_offset(row_offset, Tile::kTransposed, lane, reg, half) ==
            Tile::offset(Tile::stored_at(want_mn, want_k)));
    });
  });
}

// The address from which wgmma reads element (mn, k) of one instruction's operand.
int address_read(uint64_t descriptor, bool mn_major, int mn, int k) {
  const int start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
  const int stride = (descriptor >> 32 & 0x3fff) << 4, row_bytes = 256 >> (descriptor >> 62);
  const int row = mn_major ? k : mn, byte = 2 * (mn_major ? mn : k);
  const int address = start + byte / row_bytes * leading + row / 8 * stride + row % 8 * row_bytes +
                      byte % row_bytes;
  return address ^ (address >> 7 & (row_bytes / 16 - 1)) << 4;
}

template <int kExtent, Major kMajor>
void descriptors_find_every_element(int instruction_extent) {
  using Tile = tile::OperandTile<float16, kExtent, 64, kMajor>;
  constexpr int kBase = 37 * 1024;
  reference::for_each_coord(1, {kExtent, 64}, [&](int, Coord at) {
    const int mn = at.row % instruction_extent, k = at.col % 16;
    const uint64_t descriptor = warp::Descriptor<Tile>(kBase).at(at.row - mn, at.col - k);
    CHECK(address_read(descriptor, Tile::kTransposed, mn, k) ==
          kBase + Tile::offset(Tile::stored_at(at.row, at.col)));
  });
}

template <Major kMajor>
void operand_tiles_of_major() {
  ldmatrix_delivers_the_mma_operands<128, 32, kMajor, true>();
  ldmatrix_delivers_the_mma_operands<128, 32, kMajor, false>();
  ldmatrix_delivers_the_mma_operands<32, 128, kMajor, true>();
  descriptors_find_every_element<256, kMajor>(64);
  descriptors_find_every_element<256, kMajor>(256);
  descriptors_find_every_element<160, kMajor>(160);
  descriptors_find_every_element<80, kMajor>(80);
}

int main() {
  fragment_map_is_the_hardwares<SyncMma::Map>(4, 16, 64);
  fragment_map_is_the_hardwares<GroupMma::Map>(2, 64, 192);
  operand_tiles_of_major<Major::kK>();
  operand_tiles_of_major<Major::kMN>();
  CHECK(warp::Descriptor<tile::OperandTile<float16, 128, 64, Major::kK>>(0).at(0, 0) ==
        0x4000004000010000);
  CHECK(warp::Descriptor<tile::OperandTile<float16, 128, 64, Major::kMN>>(0).at(0, 0) ==
        0x4000004002000000);
}
