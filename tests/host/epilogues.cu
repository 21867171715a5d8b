// Both epilogues' indexing, with the host reference as the oracle.
#include "harness.h"
#include "torchlass/epilogue/direct.h"
#include "torchlass/epilogue/functors.h"
#include "torchlass/epilogue/staged_traits.h"
#include "torchlass/reference/gemm.h"
#include "torchlass/warp/mma_tensor_op.h"

using namespace torchlass;
using namespace torchlass::test;

template <class Out>
using PlainOp = epilogue::Op<epilogue::LinearCombination,
                             List<epilogue::RowVector<float16>, epilogue::Source<Out>>, List<Out>>;

using SyncMap = warp::FragmentMap<Shape<32, 32>, warp::MmaTensorOpPolicy<arch::MmaSync<float16>>>;
template <int kN>
using GroupMap = warp::FragmentMap<Shape<32, kN>,
                                   warp::MmaTensorOpPolicy<arch::Wgmma<float16, kN>, Shape<4, 1>>>;

// Two warps side by side in each partition, and each partition sums one of K's elements.
template <class Out, bool kTransposed, int kPartitions>
void direct_epilogue_matches_the_reference(Coord extent, bool with_inputs) {
  constexpr int kWarps = 2;
  using Epilogue =
      epilogue::DirectEpilogueTensorOp<PlainOp<Out>, SyncMap, kTransposed, kWarps, kPartitions>;
  const Coord output_extent = extent.transposed_if(kTransposed);
  Matrix<float16> a(1, {output_extent.row, kPartitions}), b(1, {output_extent.col, kPartitions}),
      bias(1, {1, output_extent.col});
  Matrix<Out> source(1, output_extent, 1, 1), actual(1, output_extent), expected(1, output_extent);
  for (const auto& view : {a.view, b.view, bias.view}) reference::tensor_fill(view, pattern);
  reference::tensor_fill(source.view, pattern);

  gemm::Arguments args{
      {a.input().as<const void>()}, {b.input().as<const void>()}, {.extent = output_extent}};
  if (with_inputs) {
    args.epilogue.scalars = {0.5, -2};
    args.epilogue.sources[0] = source.input().ref.template as<const void>();
    args.epilogue.row_vectors[0] = {bias.view.ref.data, {0, 0, 1}};
  }
  args.epilogue.outputs[0] = expected.view.ref.template as<void>();
  reference::gemm<PlainOp<Out>, float16>(args);
  args.epilogue.outputs[0] = actual.view.ref.template as<void>();
  const typename Epilogue::Params params(args.epilogue);

  alignas(16) char shared[Epilogue::kSharedBytes + 1];
  for (const bool depositing : {true, false}) {
    reference::for_each_coord(1, {kWarps * kPartitions, kWarpSize}, [&](int, Coord thread) {
      const int warp = thread.row, lane = thread.col, k = warp / kWarps;
      const Coord origin{0, warp % kWarps * SyncMap::kCols};
      SyncMap::Accumulators d;
      for (int i = 0; i < d.kSize; ++i) {
        const Coord at = (origin + SyncMap::coord(lane, i)).transposed_if(kTransposed);
        d[i] = pattern(0, {at.row, k}) * pattern(0, {at.col, k});
      }
      const Epilogue epilogue(params, shared, warp);
      depositing ? epilogue.deposit(d, lane) : epilogue.store(d, 0, origin, lane);
    });
  }
  CHECK(actual.same_storage(expected));
}

// Each register must land in the buffer where its element of the output belongs.
template <class Map, bool kTransposed, int kCols>
void staging_puts_each_accumulator_in_place() {
  using Traits = epilogue::StagedEpilogueTraits<PlainOp<float16>, Map, kCols, kTransposed,
                                                epilogue::Transport::kEither>;
  using Halves = typename Traits::template Packed<float16>;
  using Floats = typename Traits::template Packed<float>;
  CHECK(Traits::kSubtiles * Traits::kRegisters == Map::Accumulators::kSize);
  const Coord origin{48, 256};
  reference::for_each_coord(
      Traits::kSubtiles, {Traits::kRegisters, kWarpSize}, [&](int subtile, Coord at) {
        const int reg = at.row, lane = at.col, r = reg % (2 * Halves::kMatrices);
        const auto row_offset = [&](int naming_lane) {
          return Halves::matrix_row(naming_lane, reg - r);
        };
        CHECK(is_conflict_free(row_offset));
        const Coord first = Traits::subtile_origin(origin, subtile);
        const Coord output = (origin + Map::coord(lane, subtile * Traits::kRegisters + reg))
                                 .transposed_if(kTransposed);
        const Coord inside{output.row - first.row, output.col - first.col};
        const int expected = Traits::template Layout<float16>::offset(inside);
        CHECK(matrix_element_offset(row_offset, kTransposed, lane, r / 2, r % 2) == expected);
        CHECK(Halves::offset(lane, reg) == expected);
        CHECK(kCols > 32 ||
              Floats::offset(lane, reg) == Traits::template Layout<float>::offset(inside));
      });
}

int main() {
  for (const Coord extent : {Coord{32, 64}, {31, 58}, {17, 33}, {1, 1}}) {
    for (const bool with_inputs : {false, true}) {
      direct_epilogue_matches_the_reference<float16, false, 1>(extent, with_inputs);
      direct_epilogue_matches_the_reference<float16, false, 4>(extent, with_inputs);
      direct_epilogue_matches_the_reference<float, false, 2>(extent, with_inputs);
      direct_epilogue_matches_the_reference<float, true, 1>(extent, with_inputs);
    }
  }
  staging_puts_each_accumulator_in_place<SyncMap, false, 32>();
  staging_puts_each_accumulator_in_place<GroupMap<128>, false, 64>();
  staging_puts_each_accumulator_in_place<GroupMap<192>, false, 32>();
  staging_puts_each_accumulator_in_place<GroupMap<112>, false, 16>();
  staging_puts_each_accumulator_in_place<GroupMap<8>, true, 8>();
  staging_puts_each_accumulator_in_place<GroupMap<160>, true, 32>();
}
