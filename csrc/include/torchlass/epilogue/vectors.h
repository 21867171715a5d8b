#pragma once

#include "torchlass/arch/memory.h"
#include "torchlass/epilogue/op.h"

namespace torchlass::epilogue {

// The values of an Op's vectors that one strip of accumulators needs. Along its columns a lane
// needs 16 of every 64, so the warp pools them, one pair per lane, and shuffles.
template <class Op, class Map, bool kTransposed>
class StripVectors {
  static constexpr int kGroups = ceil_div(Map::kCols, 64);

  template <class Load>
  struct Vector {
    using Element = typename Load::Element;
    static constexpr bool kAlongColumns = (Load::kKind == Kind::kRowVector) != kTransposed;
    // A pair of 16-bit values stays in one register.
    static constexpr int kWords = sizeof(Element) == 2 ? 1 : 2;
    const Element* data;
    int64_t stride;
    int first, size;

    TORCHLASS_DEVICE Vector(const Tensors<Op>& tensors, int index, int plane, Coord origin)
        : data(static_cast<const Element*>(tensors.loads[index].data) +
               plane * tensors.loads[index].stride.batch),
          stride(Load::kKind == Kind::kRowVector ? tensors.loads[index].stride.col
                                                 : tensors.loads[index].stride.row),
          first(kAlongColumns ? origin.col : origin.row),
          size(Load::kKind == Kind::kRowVector ? tensors.extent.col : tensors.extent.row) {}

    TORCHLASS_DEVICE bool has(int offset) const { return data && first + offset < size; }
    TORCHLASS_DEVICE const Element* at(int offset) const {
      return data + (first + offset) * stride;
    }
    TORCHLASS_DEVICE uint32_t bits(int offset) const {
      if constexpr (kWords == 1) {
        return has(offset) ? bit_cast<uint16_t>(*at(offset)) : 0;
      } else {
        return has(offset) ? bit_cast<uint32_t>(to_word(*at(offset))) : 0;
      }
    }
  };

  template <class Body>
  static TORCHLASS_DEVICE void for_each_vector(Body body) {
    Op::Loads::for_each([&]<class Load, int kIndex>() {
      if constexpr (Load::kKind != Kind::kSource) body.template operator()<Vector<Load>, kIndex>();
    });
  }

 public:
  // Warms L1 for all of a warp's strips, so that the epilogue does not wait.
  static TORCHLASS_DEVICE void prefetch(const Tensors<Op>& tensors, int plane, Coord origin,
                                        int lane) {
    for_each_vector([&]<class V, int kIndex>() {
      const V vector(tensors, kIndex, plane, origin);
      const int count = V::kAlongColumns ? Map::kCols : Map::kStrips * Map::kStripDelta;
      const int offset = lane * 16 / V::kWords;
      if (offset < count && vector.has(offset)) arch::prefetch_l1(vector.at(offset));
    });
  }

  // Those along the columns serve all of a warp's strips, and the others one.
  template <bool kAlongColumns>
  TORCHLASS_DEVICE void load(const Tensors<Op>& tensors, int plane, Coord origin, int lane) {
    for_each_vector([&]<class V, int kIndex>() {
      const V vector(tensors, kIndex, plane, origin);
      TORCHLASS_UNROLL
      for (int group = 0;
           V::kAlongColumns == kAlongColumns && group < (kAlongColumns ? kGroups : 1); ++group) {
        const int first = V::kAlongColumns ? 64 * group + 2 * lane : Map::coord(lane, 0).row;
        const uint32_t low = vector.bits(first),
                       high = vector.bits(first + (V::kAlongColumns ? 1 : 8));
        words_[kIndex][group] = {V::kWords == 1 ? low | high << 16 : low, high};
      }
    });
  }

  // Fills in the fragment at `col` of the strip. `group` is `col / 64`, and is the same for
  // several.
  TORCHLASS_DEVICE void spread(typename Op::template Inputs<4>& in, int group, int col,
                               int lane) const {
    for_each_vector([&]<class V, int kIndex>() {
      Array<uint32_t, 2> words = words_[kIndex][0];
      TORCHLASS_UNROLL
      for (int w = 0; V::kAlongColumns && w < V::kWords; ++w) {
        // A plain choice would become an indexed load from local memory.
        words[w] = 0;
        TORCHLASS_UNROLL
        for (int g = 0; g < kGroups; ++g) words[w] |= words_[kIndex][g][w] & -uint32_t(g == group);
        words[w] = __shfl_sync(~0u, words[w], (col % 64 + Map::coord(lane, 0).col) / 2);
      }
      TORCHLASS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int which = V::kAlongColumns ? i % 2 : i / 2;
        if constexpr (V::kWords == 1) {
          in[Op::kAccumulators + kIndex][i] = Numeric<typename V::Element>::unpack(words[0], which);
        } else {
          in[Op::kAccumulators + kIndex][i] = bit_cast<float>(words[which]);
        }
      }
    });
  }

 private:
  Array<Array<Array<uint32_t, 2>, kGroups>, Op::Loads::kSize> words_{};
};

}  // namespace torchlass::epilogue
