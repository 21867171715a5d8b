// Shared and global memory instructions of sm_80 and later.
#pragma once

#include <cstdint>

#include "torchlass/core/array.h"
#include "torchlass/core/chunk.h"

namespace torchlass::arch {

TORCHLASS_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Copies `bytes` and fills the rest of the `kSize`, 4, 8 or 16, with zeros.
template <int kSize>
TORCHLASS_DEVICE void cp_async(void* shared, const void* global, int bytes) {
  if constexpr (kSize == 16) {
    asm volatile(
        "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
        "l"(global), "r"(bytes)
        : "memory");
  } else {
    asm volatile(
        "cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;" ::"r"(shared_address(shared)),
        "l"(global), "r"(bytes), "n"(kSize)
        : "memory");
  }
}

// Copies 16 bytes if they are `wanted`. `cp_async`'s varying count costs several more instructions.
TORCHLASS_DEVICE void cp_async_if(bool wanted, void* shared, const void* global) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; "
      "}" ::"r"(shared_address(shared)),
      "l"(global), "r"(int{wanted})
      : "memory");
}

TORCHLASS_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
TORCHLASS_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// For a count that is known only at run time. It may wait for more than that needs.
TORCHLASS_DEVICE void cp_async_wait(int pending) {
  cp_async_wait<3>();
  if (pending < 3) cp_async_wait<1>();
  if (pending < 1) cp_async_wait<0>();
}

// Loads one or four floats, under a predicate. Written in C++, the access would get a branch, and
// its address would be worked out afresh inside it.
template <int kCount>
TORCHLASS_DEVICE void load_if(bool valid, Array<float, kCount>& x, const float* global) {
  if constexpr (kCount == 4) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.f32 {%0,%1,%2,%3}, [%4]; }"
                 : "+f"(x[0]), "+f"(x[1]), "+f"(x[2]), "+f"(x[3])
                 : "l"(global), "r"(int{valid}));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.f32 %0, [%1]; }"
                 : "+f"(x[0])
                 : "l"(global), "r"(int{valid}));
  }
}

TORCHLASS_DEVICE uint16_t load_or_zero(bool valid, const uint16_t* global) {
  uint16_t x = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b16 %0, [%1]; }"
               : "+h"(x)
               : "l"(global), "r"(int{valid}));
  return x;
}

TORCHLASS_HOST_DEVICE void load_if(bool valid, Chunk& x, const Chunk* global) {
#ifdef __CUDA_ARCH__
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0,%1,%2,%3}, [%4]; }"
               : "+r"(x.words[0]), "+r"(x.words[1]), "+r"(x.words[2]), "+r"(x.words[3])
               : "l"(global), "r"(int{valid}));
#else
  if (valid) x = *global;
#endif
}

template <int kCount>
TORCHLASS_DEVICE void store_if(bool valid, float* global, const Array<float, kCount>& x) {
  if constexpr (kCount == 4) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.f32 [%4], {%0,%1,%2,%3}; }" ::"f"(
            x[0]),
        "f"(x[1]), "f"(x[2]), "f"(x[3]), "l"(global), "r"(int{valid}));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.f32 [%1], %0; }" ::"f"(x[0]),
                 "l"(global), "r"(int{valid}));
  }
}

// Both a release and an acquire. It returns what was there, or `expected` if it is not `wanted`.
TORCHLASS_DEVICE uint64_t compare_and_swap_if(bool wanted, uint64_t* global, uint64_t expected,
                                              uint64_t value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p atom.acq_rel.gpu.global.cas.b64 %0, [%1], %0, %2; }"
      : "+l"(expected)
      : "l"(global), "l"(value), "r"(int{wanted})
      : "memory");
  return expected;
}

// Loads 16 or 32 bits. The compiler cannot move the load down to its use, so it can run ahead.
template <class Word>
TORCHLASS_DEVICE void load_word_if(bool valid, uint32_t& x, const Word* global) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u%3 %0, [%1]; }"
               : "+r"(x)
               : "l"(global), "r"(int{valid}), "n"(8 * sizeof(Word))
               : "memory");
}

TORCHLASS_DEVICE uint64_t load_acquiring(const uint64_t* global) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(global) : "memory");
  return value;
}

TORCHLASS_DEVICE void prefetch_l1(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

TORCHLASS_DEVICE void prefetch_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Two or four 8x8 matrices of 16-bit elements. Lane `l` gives the address of row `l % 8` of matrix
// `l / 8`, and holds columns `2 * (l % 4)` and the next of row `l / 4` of each matrix.
template <int kCount>
using Matrices = Array<uint32_t, kCount>;

#define TORCHLASS_LDMATRIX(modifier)                                                         \
  if constexpr (kCount == 4) {                                                               \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                            \
                 : "r"(shared_address(row))                                                  \
                 : "memory");                                                                \
  } else {                                                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" modifier ".shared.b16 {%0,%1}, [%2];"       \
                 : "=r"(m[0]), "=r"(m[1])                                                    \
                 : "r"(shared_address(row))                                                  \
                 : "memory");                                                                \
  }

template <int kCount, bool kTranspose>
TORCHLASS_DEVICE Matrices<kCount> ldmatrix(const void* row) {
  Matrices<kCount> m;
  if constexpr (kTranspose) {
    TORCHLASS_LDMATRIX(".trans")
  } else {
    TORCHLASS_LDMATRIX("")
  }
  return m;
}
#undef TORCHLASS_LDMATRIX

#define TORCHLASS_STMATRIX(modifier)                                                               \
  if constexpr (kCount == 4) {                                                                     \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p stmatrix.sync.aligned.m8n8.x4" modifier \
                 ".shared.b16 [%0], {%1,%2,%3,%4}; }" ::"r"(shared_address(row)),                  \
                 "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]), "r"(int{wanted})                      \
                 : "memory");                                                                      \
  } else {                                                                                         \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p stmatrix.sync.aligned.m8n8.x2" modifier \
                 ".shared.b16 [%0], {%1,%2}; }" ::"r"(shared_address(row)),                        \
                 "r"(m[0]), "r"(m[1]), "r"(int{wanted})                                            \
                 : "memory");                                                                      \
  }

// sm_90 and later. A branch here would keep the compiler from interleaving the work before it.
template <int kCount, bool kTranspose>
TORCHLASS_DEVICE void stmatrix_if(bool wanted, void* row, const uint32_t* m) {
  if constexpr (kTranspose) {
    TORCHLASS_STMATRIX(".trans")
  } else {
    TORCHLASS_STMATRIX("")
  }
}
#undef TORCHLASS_STMATRIX

}  // namespace torchlass::arch
