// Thread block clusters and distributed shared memory (sm_90).
#pragma once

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

// Every thread of the cluster meets here. It is no memory fence, which would cost half a
// microsecond.
TORCHLASS_DEVICE void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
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
