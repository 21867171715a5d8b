#pragma once

#include "torchlass/arch/memory.h"
#include "torchlass/core/chunk.h"
#include "torchlass/core/tensor_ref.h"

namespace torchlass::tile {

// Up to eight neighbours in a row of 16-bit elements, which may lie anywhere. They are read as the
// one or two aligned chunks around them. Loading is apart from shifting, so that many loads can be
// under way at once.
class UnalignedChunk {
  static constexpr int kElements = Chunk::kElements;

 public:
  // What must be known of the tensor, so as never to read past its last element. The chunk around
  // its first is part of the same allocation.
  struct Source {
    const uint16_t* last = nullptr;
    int64_t stride = 0;

    Source() = default;
    explicit Source(const TensorView<const uint16_t>& view)
        : last(view.ref.pointer(view.batches - 1, {view.extent.row - 1, view.extent.col - 1})),
          stride(view.ref.stride.col) {}
  };

  UnalignedChunk() = default;
  TORCHLASS_HOST_DEVICE UnalignedChunk(const Source& source, const uint16_t* from, int count)
      : UnalignedChunk(from, count, (source.stride == 1) & (from + 2 * kElements <= source.last)) {}

  // For a contiguous row that goes on for at least another chunk.
  TORCHLASS_HOST_DEVICE explicit UnalignedChunk(const uint16_t* from)
      : UnalignedChunk(from, kElements, true) {}

  // With zeros past the count. `stride` is the source's.
  TORCHLASS_HOST_DEVICE Chunk shifted(int64_t stride) const {
    if (!is_loaded_ && count_ > 0) return Chunk::gather(from_, stride, count_);
    Chunk chunk = Chunk::straddling(low_, high_, skip());
    TORCHLASS_UNROLL
    for (int i = 0; i < 4; ++i)
      chunk.words[i] &= count_ > 2 * i + 1 ? ~0u : count_ > 2 * i ? 0xffff : 0;
    return chunk;
  }

 private:
  // It has no branch, which would make each load wait for the one before.
  TORCHLASS_HOST_DEVICE UnalignedChunk(const uint16_t* from, int count, bool is_loaded)
      : from_(from), low_{}, high_{}, count_(count), is_loaded_(is_loaded) {
    const auto* const chunks = reinterpret_cast<const Chunk*>(from - skip());
    arch::load_if(is_loaded & (count > 0), low_, chunks);
    arch::load_if(is_loaded & (skip() + count > kElements), high_, chunks + 1);
  }

  TORCHLASS_HOST_DEVICE int skip() const {
    return reinterpret_cast<uintptr_t>(from_) / sizeof(uint16_t) % kElements;
  }

  const uint16_t* from_;
  Chunk low_, high_;
  int count_;
  bool is_loaded_;
};

}  // namespace torchlass::tile
