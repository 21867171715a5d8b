#pragma once

#include "torchlass/arch/cluster.h"

namespace torchlass::arch {

// A shared-memory barrier that counts arrivals and bytes (sm_90).
class Mbarrier {
 public:
  TORCHLASS_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  // Makes the initialisation visible to TMA and to the cluster.
  static TORCHLASS_DEVICE void fence_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  TORCHLASS_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  TORCHLASS_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's cp.asyncs so far have landed, and does not wait for that.
  TORCHLASS_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // Orders nothing for another block. It is enough after reads that are known to be over: wgmmas
  // that were waited for, and loads whose values were used.
  TORCHLASS_DEVICE void arrive_in_block(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_address(this, rank))
                 : "memory");
  }

  // An arrival after which block `rank` may overwrite the shared memory that this thread has read.
  TORCHLASS_DEVICE void release_to_block(int rank) {
    asm volatile(TORCHLASS_RELEASE_SHARED
                 "mbarrier.arrive" TORCHLASS_AFTER_RELEASE
                 ".shared::cluster.b64 _, [%0];" ::"r"(peer_address(this, rank))
                 : "memory");
  }

  // Writes `value` to block `rank`'s copy of `slot`, and releases it by counting its bytes on that
  // block's barrier.
  TORCHLASS_DEVICE void send_to_block(int rank, int* slot, int value) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
            peer_address(slot, rank)),
        "r"(value), "r"(peer_address(this, rank))
        : "memory");
  }

  TORCHLASS_DEVICE void send_to_block(int rank, float4* slots, int index, float4 value) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, "
        "[%5];" ::"r"(peer_address(slots, rank) + index * uint32_t{sizeof(float4)}),
        "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(peer_address(this, rank))
        : "memory");
  }

  // Returns once the phase of this parity is complete.
  TORCHLASS_DEVICE void wait(int parity) { spin<false>(parity); }

  // The wait that pairs with another block's `release_to_block` or `send_to_block`.
  TORCHLASS_DEVICE void acquire_from_cluster(int parity) {
    spin<true>(parity);
    asm volatile(TORCHLASS_ACQUIRE_SHARED ::: "memory");
  }

  TORCHLASS_DEVICE uint32_t address() const { return shared_address(this); }

 private:
  template <bool kCluster>
  TORCHLASS_DEVICE void spin(int parity) {
    for ([[maybe_unused]] int tries = 0; !try_wait<kCluster>(parity);) {
#ifdef TORCHLASS_DEBUG
      // A wrong arrival or byte count would otherwise hang the GPU.
      if (++tries == 1 << 20) __trap();
#endif
    }
  }

  template <bool kCluster>
  TORCHLASS_DEVICE bool try_wait(int parity) {
    uint32_t done;
#define TORCHLASS_TRY_WAIT(order)                                      \
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity" order        \
               ".shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }" \
               : "=r"(done)                                            \
               : "r"(address()), "r"(parity)                           \
               : "memory")
    if constexpr (kCluster) {
      TORCHLASS_TRY_WAIT(TORCHLASS_BEFORE_ACQUIRE);
    } else {
      TORCHLASS_TRY_WAIT("");
    }
#undef TORCHLASS_TRY_WAIT
    return done;
  }

  uint64_t state_;
};

}  // namespace torchlass::arch
