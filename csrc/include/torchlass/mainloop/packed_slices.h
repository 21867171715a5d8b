// What the mainloops for a packed weight share. A step is some slices, each within one group.
#pragma once

#include <climits>

#include "torchlass/launch/arguments.h"
#include "torchlass/mainloop/group_readers.h"
#include "torchlass/mainloop/recompute.h"

namespace torchlass::mainloop {

// Reads and decodes a thread's `OwnRows` of a `tile::PackedTile`.
template <class Rows, class Tile>
struct PackedSlices {
  // One slice of a row. `own` is where the thread's first row starts. The others lie in the same
  // phase of the swizzle.
  template <int kBits>
  static TORCHLASS_HOST_DEVICE auto read(const char* tile, int own, int row, int slice) {
    Array<Chunk, kBits / 4> chunks;
    TORCHLASS_UNROLL
    for (int i = 0; i < chunks.kSize; ++i) {
      chunks[i] = *reinterpret_cast<const Chunk*>(
          tile + (own ^ (slice * chunks.kSize + i) * Chunk::kBytes) +
          Tile::template offset<kBits>(Rows::part_of(row), Rows::distance_of(row)));
    }
    return bit_cast<Array<uint32_t, kBits>>(chunks);
  }

  // A lane's pair of the eight values that are number `index` in a slice.
#pragma nv_exec_check_disable
  template <int kBits, class Decode>
  static TORCHLASS_HOST_DEVICE uint32_t pair(const Decode& decode,
                                             const Array<uint32_t, kBits>& words, int index,
                                             int in_quad) {
    return decode(words[index * kBits / 4], words[index * kBits / 4 + kBits / 8], in_quad);
  }

  // Calls `body.operator()<Groups>()` with the quickest group reader for the weight. Without
  // `kSharesGroups`, a lane must decode only the slice whose group it reads. `first` is the
  // weight of any segment along N, all of which have the same format and groups.
  template <class Element, bool kSharesGroups, class Weight>
  static TORCHLASS_DEVICE void with_groups(const Weight& first, const Weight& own, auto body) {
    const bool is_narrow = first.is_narrow();
    if constexpr (std::is_same_v<Element, bfloat16>) {
      if (CentredGroups<Rows, Weight, 4>::suits(own)) {
        return is_narrow ? body.template operator()<CentredGroups<Rows, Weight, 4>>()
                         : body.template operator()<CentredGroups<Rows, Weight, 8>>();
      }
    }
    if (!is_narrow) {
      body.template operator()<AnyGroups<Rows, Weight, 8, kSharesGroups>>();
    } else if (kSharesGroups && 1 << first.packings[0].group_bits < Rows::kStep) {
      body.template operator()<AnyGroups<Rows, Weight, 4, kSharesGroups>>();
    } else {
      body.template operator()<AnyGroups<Rows, Weight, 4, false>>();
    }
  }

  // Finds the rows that the decoders get wrong: those with a NaN in e4m3, or too small a scale.
  template <class Groups>
  class Faults {
   public:
    TORCHLASS_DEVICE explicit Faults(const Packing& packing)
        : is_float_(Groups::kBits == 8 && !Groups::kIsLean && packing.format == Packing::kE4m3) {}

    // For each step. Each lane of a quad looks at one slice.
    TORCHLASS_DEVICE void look(const char* tile, int own, int in_quad) {
      if (!is_float_) return;
      TORCHLASS_UNROLL
      for (int i = 0; i < Rows::kCount; ++i) {
        const auto words = read<Groups::kBits>(tile, own, i, in_quad % Rows::kSlices);
        nan_rows_ |= Numeric<e4m3>::has_nan(words) << i;
      }
    }

    // After the last step.
    TORCHLASS_DEVICE void share_in_quad() {
      if (!is_float_) return;
      nan_rows_ |= __shfl_xor_sync(~0u, nan_rows_, 1);
      nan_rows_ |= __shfl_xor_sync(~0u, nan_rows_, 2);
    }

    // What a row's sums must be multiplied by. It is NaN for a row that was decoded wrongly.
    TORCHLASS_DEVICE float factor(const Groups& groups, int row) const {
      return groups.was_exact(row) && !(nan_rows_ >> row & 1) ? Groups::kShortfall : NAN;
    }

   private:
    bool is_float_;
    unsigned nan_rows_ = 0;
  };
};

// The decoders of bfloat16 cannot take every scale. Rows with such a one have no finite sums, and
// those are computed again from the operands in global memory.
template <class Element, int kStacked>
struct PackedOperands {
  TensorView<const Element> input;
  Array<TensorRef<const uint8_t>, kStacked> weights;

  PackedOperands() = default;
  explicit PackedOperands(const gemm::Arguments& args) : input(args.a.view.as<const Element>()) {
    for (int i = 0; i < weights.kSize; ++i)
      weights[i] = args.operand(true, i).view.ref.template as<const uint8_t>();
  }

  // For sums over K from `begin` to `end`, or to its edge.
  template <class Map, bool kTransposed, class Window>
  TORCHLASS_DEVICE void recompute(auto& sums, const auto& weight, int plane, Coord origin,
                                  int begin = 0, int end = INT_MAX) const {
    if constexpr (std::is_same_v<Element, bfloat16>) {
      const auto is_stored = [&](Coord at) {
        return at.row < input.extent.row & at.col < weight.extent & Window::holds(plane, at.row);
      };
      const auto product = [&](int part, Coord at, bool is_wanted) {
        const int batch = Window::vector_plane(plane);
        const uint8_t* const row = weights[part].pointer(batch, {at.col, 0});
        const Packing& packing = weight.packings[part];
        return add_products<1>(
            0, is_wanted, begin, smaller(packing.depth, end),
            [&](int k) { return to_float(input.at(0, {at.row, k})); },
            [&](int k) { return packing.value<Element>(row, batch, {at.col, k}); });
      };
      recompute_non_finite<Map, kTransposed>(sums, origin, is_stored, product);
    }
  }
};

}  // namespace torchlass::mainloop
