// The tensor memory accelerator (sm_90). Every map has three dimensions: column, row, batch.
#pragma once

#include <cuda.h>

#include "torchlass/arch/mbarrier.h"
#include "torchlass/core/shape.h"

namespace torchlass::arch {

// L2 eviction policies, as `createpolicy` encodes them.
enum class CacheHint : uint64_t {
  kNormal = 0x1000000000000000,
  kEvictFirst = 0x12F0000000000000,
};

TORCHLASS_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

TORCHLASS_DEVICE void tma_load(void* shared, const CUtensorMap& map, int batch, Coord at,
                               Mbarrier& full, CacheHint hint) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(batch), "r"(full.address()),
      "l"(static_cast<uint64_t>(hint))
      : "memory");
}

// The data and the byte count land at the same offsets in every block of the mask.
TORCHLASS_DEVICE void tma_load_multicast(void* shared, const CUtensorMap& map, int batch, Coord at,
                                         Mbarrier& full, CacheHint hint, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(
          shared_address(shared)),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(batch), "r"(full.address()), "h"(blocks),
      "l"(static_cast<uint64_t>(hint))
      : "memory");
}

// With no map. Both addresses and the size are multiples of 16.
TORCHLASS_DEVICE void bulk_load(void* shared, const void* global, int bytes, Mbarrier& full) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(full.address())
      : "memory");
}

// Prefetches into L2. It leaves out the bytes at either end that fill no aligned unit of 16.
TORCHLASS_DEVICE void bulk_prefetch(const void* global, int bytes) {
  const int skipped = -reinterpret_cast<uintptr_t>(global) & 15, rest = (bytes - skipped) & ~15;
  if (rest > 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                     static_cast<const char*>(global) + skipped),
                 "r"(rest)
                 : "memory");
}

TORCHLASS_DEVICE void tma_prefetch(const CUtensorMap& map, int batch, Coord at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(at.col), "r"(at.row), "r"(batch)
               : "memory");
}

TORCHLASS_DEVICE void tma_store(const CUtensorMap& map, int batch, Coord at, const void* shared) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(at.col), "r"(at.row), "r"(batch), "r"(shared_address(shared))
      : "memory");
}

TORCHLASS_DEVICE void tma_store_commit() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all but the calling thread's last `pending` groups have read their shared memory. The
// instruction takes a constant, so a `pending` of two waits as one does.
TORCHLASS_DEVICE void tma_store_wait(int pending) {
  if (pending == 0) {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  } else if (pending < 3) {
    asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
  } else {
    asm volatile("cp.async.bulk.wait_group.read 3;" ::: "memory");
  }
}

// Must come between a thread's write to shared memory, cp.async's included, and its reading by TMA
// or wgmma: in every writer before their barrier, or in every reader after it.
TORCHLASS_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace torchlass::arch
