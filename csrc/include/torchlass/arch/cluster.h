// Thread block clusters and distributed shared memory (sm_90).
#pragma once

#include <cuda_runtime_api.h>

#include "torchlass/arch/memory.h"

namespace torchlass::arch {

TORCHLASS_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

TORCHLASS_DEVICE int cluster_index() {
  int index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

TORCHLASS_DEVICE int cluster_count() {
  int count;
  asm("mov.u32 %0, %%nclusterid.x;" : "=r"(count));
  return count;
}

// A block's accesses to its own shared memory happen before a peer's only through a release and an
// acquire whose scope is the cluster. A barrier's default scope is the block, and the hardware does
// let a remote arrival overtake an earlier load. These fences cover shared memory alone, since one
// that waits for global memory too costs half a microsecond.
#if CUDART_VERSION >= 12080
#define TORCHLASS_RELEASE_SHARED "fence.release.sync_restrict::shared::cta.cluster;"
#define TORCHLASS_ACQUIRE_SHARED "fence.acquire.sync_restrict::shared::cluster.cluster;"
#define TORCHLASS_AFTER_RELEASE ".relaxed.cluster"
#define TORCHLASS_BEFORE_ACQUIRE ".relaxed.cluster"
#else
#define TORCHLASS_RELEASE_SHARED "fence.acq_rel.cluster;"
#define TORCHLASS_ACQUIRE_SHARED ""
#define TORCHLASS_AFTER_RELEASE ".release.cluster"
#define TORCHLASS_BEFORE_ACQUIRE ".acquire.cluster"
#endif

// Every thread of the cluster meets here. It releases nothing.
TORCHLASS_DEVICE void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The same, after which peers may overwrite the shared memory that this thread has used.
TORCHLASS_DEVICE void cluster_sync() {
  asm volatile(TORCHLASS_RELEASE_SHARED ::: "memory");
  cluster_sync_relaxed();
}

// The address of the same shared variable in block `rank`.
TORCHLASS_DEVICE uint32_t peer_address(const void* shared, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(shared)), "r"(rank));
  return address;
}

}  // namespace torchlass::arch
