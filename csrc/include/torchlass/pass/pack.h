// Eight neighbours of a row, on their way between memory and a thread's floats.
#pragma once

#include <type_traits>

#include "torchlass/core/chunk.h"
#include "torchlass/launch/rows.h"

namespace torchlass::pass {

inline constexpr int kPackWidth = Chunk::kElements;
using Floats = Array<float, kPackWidth>;

// As an element type, it stands for whichever a tensor has. That takes more registers and time.
struct AnyType {};

template <class Half>
TORCHLASS_DEVICE Chunk rounded(const Floats& values) {
  Chunk chunk;
  TORCHLASS_UNROLL
  for (int i = 0; i < kPackWidth; i += 2)
    chunk.words[i / 2] = Numeric<Half>::pack(values[i], values[i + 1]);
  return chunk;
}

// Loading is apart from widening, so that many loads can be under way at once.
template <class Element>
class Pack {
  static constexpr bool kIsAny = std::is_same_v<Element, AnyType>;

 public:
  static TORCHLASS_DEVICE Chunk* address(const Rows& rows, int64_t offset) {
    return reinterpret_cast<Chunk*>(kIsAny ? rows.at(offset)
                                           : static_cast<char*>(rows.data) + 2 * offset);
  }

  // Zeros, unless it is `wanted` and the tensor is given.
  TORCHLASS_DEVICE void load(const Rows& rows, int64_t offset, bool wanted = true) {
    chunks_ = {};
    if (!wanted || !rows) return;
    chunks_[0] = address(rows, offset)[0];
    if (kIsAny && rows.is_wide()) chunks_[kIsAny] = address(rows, offset)[1];
  }

  TORCHLASS_DEVICE Floats widen(const Rows& rows) const {
    if constexpr (kIsAny) {
      if (rows.is_wide()) return bit_cast<Floats>(chunks_);
      return rows.type == Type::kBFloat16 ? unpack<bfloat16>() : unpack<float16>();
    } else {
      return unpack<Element>();
    }
  }

  static TORCHLASS_DEVICE Floats read(const Rows& rows, int64_t offset, bool wanted = true) {
    Pack pack;
    pack.load(rows, offset, wanted);
    return pack.widen(rows);
  }

  static TORCHLASS_DEVICE void write(const Rows& rows, int64_t offset, const Floats& values) {
    Chunk* const to = address(rows, offset);
    if constexpr (!kIsAny) {
      *to = rounded<Element>(values);
    } else if (rows.is_wide()) {
      const auto halves = bit_cast<Array<Chunk, 2>>(values);
      to[0] = halves[0], to[1] = halves[1];
    } else {
      *to = rows.type == Type::kBFloat16 ? rounded<bfloat16>(values) : rounded<float16>(values);
    }
  }

 private:
  template <class Half>
  TORCHLASS_DEVICE Floats unpack() const {
    Floats values;
    TORCHLASS_UNROLL
    for (int i = 0; i < kPackWidth; ++i)
      values[i] = Numeric<Half>::unpack(chunks_[0].words[i / 2], i % 2);
    return values;
  }

  Array<Chunk, 1 + kIsAny> chunks_;
};

using AnyPack = Pack<AnyType>;

// A norm's factors, which are one if it has no weight.
TORCHLASS_DEVICE Floats factors_of(Floats loaded, const Rows& weight, float offset) {
  TORCHLASS_UNROLL
  for (int i = 0; i < kPackWidth; ++i) loaded[i] += weight ? offset : 1;
  return loaded;
}

}  // namespace torchlass::pass
