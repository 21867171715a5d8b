// Hopper's warpgroup MMA (sm_90a): four warps, operands in shared memory, fp32 accumulators.
#pragma once

#include <type_traits>

#include "torchlass/core/array.h"
#include "torchlass/core/float8.h"
#include "torchlass/core/shape.h"

namespace torchlass::arch {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupSize = kWarpgroupWarps * kWarpSize;

TORCHLASS_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

TORCHLASS_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
TORCHLASS_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The wait names no registers, so this keeps the compiler from reading them before it.
template <int kCount>
TORCHLASS_DEVICE void pin_registers(float* registers) {
  TORCHLASS_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

// Likewise, operands in registers must be complete before the fence.
template <int kCount>
TORCHLASS_DEVICE void pin_registers(Array<uint32_t, kCount>& registers) {
  TORCHLASS_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

template <class TileA, class TileB, class A, class B>
inline constexpr bool kHold =
    std::is_same_v<typename TileA::Element, A> && std::is_same_v<typename TileB::Element, B>;

// D = A * B (+ D) on a tile of 64 x kN x 32 bytes. With A in registers, B is K-major. In FP8, each
// operand's tile says which format it has.
template <class Element, int kN>
struct Wgmma;

// clang-format off
// TORCHLASS_REGS_n(F) applies F to the number of each accumulator of width n after the first.
#define TORCHLASS_REGS_8(F) F(1) F(2) F(3)
#define TORCHLASS_REGS_16(F) TORCHLASS_REGS_8(F) F(4) F(5) F(6) F(7)
#define TORCHLASS_REGS_32(F) TORCHLASS_REGS_16(F) F(8) F(9) F(10) F(11) F(12) F(13) F(14) F(15)
#define TORCHLASS_REGS_48(F) TORCHLASS_REGS_32(F) F(16) F(17) F(18) F(19) F(20) F(21) F(22) F(23)
#define TORCHLASS_REGS_64(F) TORCHLASS_REGS_48(F) F(24) F(25) F(26) F(27) F(28) F(29) F(30) F(31)
#define TORCHLASS_REGS_80(F) TORCHLASS_REGS_64(F) F(32) F(33) F(34) F(35) F(36) F(37) F(38) F(39)
#define TORCHLASS_REGS_96(F) TORCHLASS_REGS_80(F) F(40) F(41) F(42) F(43) F(44) F(45) F(46) F(47)
#define TORCHLASS_REGS_112(F) TORCHLASS_REGS_96(F) F(48) F(49) F(50) F(51) F(52) F(53) F(54) F(55)
#define TORCHLASS_REGS_128(F) TORCHLASS_REGS_112(F) F(56) F(57) F(58) F(59) F(60) F(61) F(62) F(63)
#define TORCHLASS_REGS_144(F) TORCHLASS_REGS_128(F) F(64) F(65) F(66) F(67) F(68) F(69) F(70) F(71)
#define TORCHLASS_REGS_160(F) TORCHLASS_REGS_144(F) F(72) F(73) F(74) F(75) F(76) F(77) F(78) F(79)
#define TORCHLASS_REGS_176(F) TORCHLASS_REGS_160(F) F(80) F(81) F(82) F(83) F(84) F(85) F(86) F(87)
#define TORCHLASS_REGS_192(F) TORCHLASS_REGS_176(F) F(88) F(89) F(90) F(91) F(92) F(93) F(94) F(95)
#define TORCHLASS_REGS_208(F) TORCHLASS_REGS_192(F) F(96) F(97) F(98) F(99) F(100) F(101) F(102) F(103)
#define TORCHLASS_REGS_224(F) TORCHLASS_REGS_208(F) F(104) F(105) F(106) F(107) F(108) F(109) F(110) F(111)
#define TORCHLASS_REGS_240(F) TORCHLASS_REGS_224(F) F(112) F(113) F(114) F(115) F(116) F(117) F(118) F(119)
#define TORCHLASS_REGS_256(F) TORCHLASS_REGS_240(F) F(120) F(121) F(122) F(123) F(124) F(125) F(126) F(127)
#define TORCHLASS_REG_NAME(i) ",%" #i
#define TORCHLASS_REG_OPERAND(i) , "+f"(d[i])

#define TORCHLASS_WITH_MAJORS(a_at, b_at) ", %" #a_at ", %" #b_at
#define TORCHLASS_WITHOUT_MAJORS(a_at, b_at) ""

#define TORCHLASS_WGMMA_ASM(n, kind, MAJORS, a_at, b_at, accumulate_at, a_major, b_major, spare)\
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #accumulate_at ", 0;"                         \
               "wgmma.mma_async.sync.aligned.m64n" #n kind                                      \
               " {%0" TORCHLASS_REGS_##n(TORCHLASS_REG_NAME) "}, %" #a_at ", %" #b_at           \
               ", p, 1, 1" MAJORS(a_major, b_major) "; }"                                       \
               : "+f"(d[0]) TORCHLASS_REGS_##n(TORCHLASS_REG_OPERAND)                           \
               : "l"(a), "l"(b), "r"(int{accumulate}),                                          \
                 "n"(int{kMajorA == Major::kMN}), "n"(int{kMajorB == Major::kMN}))

#define TORCHLASS_WGMMA_FROM_REGISTERS(n, kind, b_major, a0, a1, a2, a3, b_at, accumulate_at)   \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #accumulate_at ", 0;"                         \
               "wgmma.mma_async.sync.aligned.m64n" #n kind                                      \
               " {%0" TORCHLASS_REGS_##n(TORCHLASS_REG_NAME) "},"                               \
               " {%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #b_at ", p, 1, 1" b_major "; }"      \
               : "+f"(d[0]) TORCHLASS_REGS_##n(TORCHLASS_REG_OPERAND)                           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}))

// The arguments after n number the six operands that follow the accumulators.
#define TORCHLASS_WGMMA(n, ...)                                                                 \
  template <class Element>                                                                      \
  struct Wgmma<Element, n> {                                                                    \
    using WarpShape = Shape<16, n, 32 / sizeof(Element)>;                                       \
    template <class TileA, class TileB>                                                         \
    static TORCHLASS_DEVICE void mma(float* d, uint64_t a, uint64_t b, bool accumulate) {       \
      constexpr Major kMajorA = TileA::kMajor, kMajorB = TileB::kMajor;                         \
      static_assert(sizeof(Element) == 2 || (kMajorA == Major::kK && kMajorB == Major::kK));    \
      if constexpr (kHold<TileA, TileB, e4m3, e4m3>) {                                          \
        TORCHLASS_WGMMA_ASM(n, "k32.f32.e4m3.e4m3", TORCHLASS_WITHOUT_MAJORS, __VA_ARGS__);     \
      } else if constexpr (kHold<TileA, TileB, e4m3, e5m2>) {                                   \
        TORCHLASS_WGMMA_ASM(n, "k32.f32.e4m3.e5m2", TORCHLASS_WITHOUT_MAJORS, __VA_ARGS__);     \
      } else if constexpr (kHold<TileA, TileB, e5m2, e4m3>) {                                   \
        TORCHLASS_WGMMA_ASM(n, "k32.f32.e5m2.e4m3", TORCHLASS_WITHOUT_MAJORS, __VA_ARGS__);     \
      } else if constexpr (kHold<TileA, TileB, e5m2, e5m2>) {                                   \
        TORCHLASS_WGMMA_ASM(n, "k32.f32.e5m2.e5m2", TORCHLASS_WITHOUT_MAJORS, __VA_ARGS__);     \
      } else if constexpr (std::is_same_v<Element, float16>) {                                  \
        TORCHLASS_WGMMA_ASM(n, "k16.f32.f16.f16", TORCHLASS_WITH_MAJORS, __VA_ARGS__);          \
      } else if constexpr (std::is_same_v<Element, bfloat16>) {                                 \
        TORCHLASS_WGMMA_ASM(n, "k16.f32.bf16.bf16", TORCHLASS_WITH_MAJORS, __VA_ARGS__);        \
      } else {                                                                                  \
        static_assert(std::is_same_v<Element, tfloat32>, "wgmma has no such type");             \
        TORCHLASS_WGMMA_ASM(n, "k8.f32.tf32.tf32", TORCHLASS_WITHOUT_MAJORS, __VA_ARGS__);      \
      }                                                                                         \
    }                                                                                           \
    static TORCHLASS_DEVICE void mma_from_registers(float* d, const uint32_t* a, uint64_t b,    \
                                                    bool accumulate) {                          \
      if constexpr (std::is_same_v<Element, tfloat32>) {                                        \
        TORCHLASS_WGMMA_FROM_REGISTERS(n, "k8.f32.tf32.tf32", "", __VA_ARGS__);                 \
      } else if constexpr (std::is_same_v<Element, float16>) {                                  \
        TORCHLASS_WGMMA_FROM_REGISTERS(n, "k16.f32.f16.f16", ", 0", __VA_ARGS__);               \
      } else {                                                                                  \
        static_assert(std::is_same_v<Element, bfloat16>);                                       \
        TORCHLASS_WGMMA_FROM_REGISTERS(n, "k16.f32.bf16.bf16", ", 0", __VA_ARGS__);             \
      }                                                                                         \
    }                                                                                           \
  };

TORCHLASS_WGMMA(8, 4, 5, 6, 7, 8, 9)
TORCHLASS_WGMMA(16, 8, 9, 10, 11, 12, 13)
TORCHLASS_WGMMA(32, 16, 17, 18, 19, 20, 21)
TORCHLASS_WGMMA(48, 24, 25, 26, 27, 28, 29)
TORCHLASS_WGMMA(64, 32, 33, 34, 35, 36, 37)
TORCHLASS_WGMMA(80, 40, 41, 42, 43, 44, 45)
TORCHLASS_WGMMA(96, 48, 49, 50, 51, 52, 53)
TORCHLASS_WGMMA(112, 56, 57, 58, 59, 60, 61)
TORCHLASS_WGMMA(128, 64, 65, 66, 67, 68, 69)
TORCHLASS_WGMMA(144, 72, 73, 74, 75, 76, 77)
TORCHLASS_WGMMA(160, 80, 81, 82, 83, 84, 85)
TORCHLASS_WGMMA(176, 88, 89, 90, 91, 92, 93)
TORCHLASS_WGMMA(192, 96, 97, 98, 99, 100, 101)
TORCHLASS_WGMMA(208, 104, 105, 106, 107, 108, 109)
TORCHLASS_WGMMA(224, 112, 113, 114, 115, 116, 117)
TORCHLASS_WGMMA(240, 120, 121, 122, 123, 124, 125)
TORCHLASS_WGMMA(256, 128, 129, 130, 131, 132, 133)
// clang-format on

}  // namespace torchlass::arch
