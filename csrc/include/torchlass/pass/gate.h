// The experts' gate as a pass, for the layers whose first GEMM cannot run it in its epilogue.
#pragma once

#include "torchlass/launch/routing.h"
#include "torchlass/pass/block_sum.h"

namespace torchlass::pass {

inline constexpr int kGatingThreads = 128;

// One row. `activation` is the one that the Gating names.
template <bool kBackward>
class GatedRow {
 public:
  TORCHLASS_HOST_DEVICE GatedRow(const Gating& gating, int row)
      : gating_(gating),
        row_(row),
        weight_(kBackward ? gating.weights[row] : 1),
        step_(gating.interleaved ? 2 : 1),
        to_up_(gating.interleaved ? 1 : gating.width) {}

  // The part of the routing weight's gradient from the columns that were run.
  TORCHLASS_HOST_DEVICE float weight_gradient() const { return weight_gradient_; }

  TORCHLASS_HOST_DEVICE void run_elements(auto activation, int first, int step) {
    const auto &pre = gating_.pre, &hidden = gating_.hidden, &of_pre = gating_.pre_gradient;
    for (int col = first; col < gating_.width; col += step) {
      const int64_t from = pre.offset(row_) + col * step_, to = of_pre.offset(row_) + col * step_;
      float gate = pre.element(from), up = pre.element(from + to_up_);
      float value = kBackward ? hidden.element(hidden.offset(row_) + col) : 0;
      run(activation, gate, up, value);
      hidden.set_element(hidden.offset(row_) + col, value);
      if (kBackward) of_pre.set_element(to, gate), of_pre.set_element(to + to_up_, up);
    }
  }

  template <bool kInterleaved>
  TORCHLASS_DEVICE void run_packs(auto activation, int first, int step) {
    const auto &pre = gating_.pre, &hidden = gating_.hidden, &of_pre = gating_.pre_gradient;
    const int to_second = kInterleaved ? kPackWidth : gating_.width;
    for (int col = first * kPackWidth; col < gating_.width; col += step * kPackWidth) {
      const int64_t from = pre.offset(row_) + col * step_, to = of_pre.offset(row_) + col * step_;
      AnyPack packs[3];
      packs[0].load(pre, from), packs[1].load(pre, from + to_second);
      packs[2].load(hidden, hidden.offset(row_) + col, kBackward);
      Floats both[2] = {packs[0].widen(pre), packs[1].widen(pre)}, values = packs[2].widen(hidden);
      TORCHLASS_UNROLL
      for (int i = 0; i < kPackWidth; ++i) {
        const int gate = kInterleaved ? 2 * i : i, up = gate + (kInterleaved ? 1 : kPackWidth);
        run(activation, both[gate / kPackWidth][gate % kPackWidth],
            both[up / kPackWidth][up % kPackWidth], values[i]);
      }
      AnyPack::write(hidden, hidden.offset(row_) + col, values);
      if (kBackward)
        AnyPack::write(of_pre, to, both[0]), AnyPack::write(of_pre, to + to_second, both[1]);
    }
  }

 private:
  // Backward is given the gradient in `value`, and replaces `gate` and `up` with their gradients.
  // As in torch, a NaN passes a clamp, and a value at the limit has a gradient.
  TORCHLASS_HOST_DEVICE void run(auto activation, float& gate, float& up, float& value) {
    const float limit = gating_.limit, weighted = value * weight_;
    const float factor = (up > limit ? limit : up < -limit ? -limit : up) + gating_.offset;
    const epilogue::Activated gated = activation(gate > limit ? limit : gate, weighted * factor);
    const float hidden = gated.value * factor;
    weight_gradient_ = fmaf(value, hidden, weight_gradient_);
    gate = gate > limit ? 0 : gated.gradient;
    up = fabsf(up) > limit ? 0 : weighted * gated.value;
    value = weight_ * hidden;
  }

  const Gating& gating_;
  int row_;
  float weight_;
  int step_, to_up_;
  float weight_gradient_ = 0;
};

// A block has one row.
template <bool kBackward>
__global__ void __launch_bounds__(kGatingThreads) gate_rows(const __grid_constant__ Gating gating) {
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();
  GatedRow<kBackward> row(gating, blockIdx.x);
  epilogue::with_activation(gating.activation, [&](auto activation) {
    if (gating.width % kPackWidth) {
      row.run_elements(activation, threadIdx.x, kGatingThreads);
    } else if (gating.interleaved) {
      row.template run_packs<true>(activation, threadIdx.x, kGatingThreads);
    } else {
      row.template run_packs<false>(activation, threadIdx.x, kGatingThreads);
    }
  });
  if constexpr (kBackward) {
    const float total = BlockSum<1>()({row.weight_gradient()})[0];
    if (threadIdx.x == 0) gating.weight_gradients[blockIdx.x] = total;
  }
}

}  // namespace torchlass::pass
