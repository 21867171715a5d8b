// The six activations, as four formulas. NaNs and infinities come out as in torch, and no
// step overflows for a finite argument unless the result does.
#pragma once

#include <cmath>

#include "torchlass/arch/math.h"

namespace torchlass::epilogue {

enum class Activation { kRelu, kRelu2, kGelu, kGeluTanh, kQuickGelu, kSilu };
inline constexpr const char* kActivationNames[] = {"relu",      "relu2",      "gelu",
                                                   "gelu_tanh", "quick_gelu", "silu"};

// An activation's value, and an incoming gradient carried back through it.
struct Activated {
  float value, gradient;
};

inline constexpr float kLog2E = 1.4426950409f;

// max(x, 0), or its square.
struct Rectifier {
  bool squared;

  TORCHLASS_HOST_DEVICE Activated operator()(float x, float gradient = 0) const {
    const float positive = x < 0 ? 0 : x;
    return {squared ? positive * positive : positive, x <= 0    ? 0
                                                      : squared ? 2 * (x * gradient)
                                                                : gradient};
  }
};

// x * sigmoid(scale * x)
struct SigmoidGate {
  float scale;

  TORCHLASS_HOST_DEVICE Activated operator()(float x, float gradient = 0) const {
    const float gate = arch::reciprocal(1 + arch::exp2(-kLog2E * scale * x)), value = x * gate;
    return {value, gradient * fmaf(fmaf(-value, gate, value), scale, gate)};
  }
};

// The tanh GELU, since (1 + tanh(z)) / 2 is sigmoid(2 * z).
struct CubicSigmoidGate {
  TORCHLASS_HOST_DEVICE Activated operator()(float x, float gradient = 0) const {
    constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;  // 2 * sqrt(2 / pi)
    const float square = x * x;
    const float gate =
        arch::reciprocal(1 + arch::exp2(x * fmaf(-kLog2E * kCubic, square, -kLog2E * kLinear)));
    const float value = x * gate;
    // Long before the limit the gate is 0 or 1, and an infinite slope would meet a zero.
    const float inner_slope = fmaf(3 * kCubic, fminf(square, 1e4f), kLinear);
    return {value, gradient * fmaf(fmaf(-value, gate, value), inner_slope, gate)};
  }
};

// x * Phi(x). The polynomial is a minimax fit to log2 of the normal tail. It gives the tail within
// 2e-8 before rounding, and falls all the way to infinity.
struct NormalGate {
  TORCHLASS_HOST_DEVICE Activated operator()(float x, float gradient = 0) const {
    constexpr float kNormalisation = 0.3989422804f;
    const float distance = fabsf(x);
    float log_tail = -2.334943718e-6f;
    log_tail = fmaf(log_tail, distance, 3.373775059e-5f);
    log_tail = fmaf(log_tail, distance, -1.612935124e-4f);
    log_tail = fmaf(log_tail, distance, -1.917043434e-4f);
    log_tail = fmaf(log_tail, distance, 7.126866209e-3f);
    log_tail = fmaf(log_tail, distance, -5.253361387e-2f);
    log_tail = fmaf(log_tail, distance, -4.591982813e-1f);
    log_tail = fmaf(log_tail, distance, -1.151106042f);
    const float tail = arch::exp2(fmaf(log_tail, distance, -1)), gate = x < 0 ? tail : 1 - tail;
    const float bell = arch::exp2(-0.5f * kLog2E * x * x);
    return {x * gate, gradient * fmaf(x * bell, kNormalisation, gate)};
  }
};

#pragma nv_exec_check_disable
template <class Body>
TORCHLASS_HOST_DEVICE void with_activation(Activation activation, Body body) {
  if (activation <= Activation::kRelu2) {
    body(Rectifier{activation == Activation::kRelu2});
  } else if (activation == Activation::kGelu) {
    body(NormalGate{});
  } else if (activation == Activation::kGeluTanh) {
    body(CubicSigmoidGate{});
  } else {
    body(SigmoidGate{activation == Activation::kQuickGelu ? 1.702f : 1});
  }
}

}  // namespace torchlass::epilogue
