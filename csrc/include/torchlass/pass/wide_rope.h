// Rotary embeddings of heads that are too wide for a warp to hold, with no norm.
//
// A block has one token. A thread reads its pack's partner from memory too, where the cache has it.
#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/pass/pack.h"

namespace torchlass::pass {

struct WideRopeParams {
  static constexpr int kThreads = 256;
  Rotation rotation;
  bool is_backward;
};

static __global__ void __launch_bounds__(WideRopeParams::kThreads)
    rotate_wide(const __grid_constant__ WideRopeParams params) {
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();
  const Rotation& rotation = params.rotation;
  const int batch = blockIdx.x / rotation.positions, position = blockIdx.x % rotation.positions;
  const int packs = rotation.width / kPackWidth;
  const auto angles = [&](const Rows& rows, int col) {
    return AnyPack::read(rows, rows.offset(batch, position) + col);
  };

  for (const Heads& heads : rotation.heads.items) {
    const Rows &input = params.is_backward ? heads.gradient : heads.input, &output = heads.output;
    for (int index = threadIdx.x; index < heads.count * packs; index += blockDim.x) {
      const int head = index / packs, col = index % packs * kPackWidth;
      const int64_t row = input.offset(batch, head, position);
      Floats x = AnyPack::read(input, row + col);
      if (col < rotation.rotated) {
        const int partner = rotation.interleaved ? col : rotation.partner_of(col);
        const Floats others = AnyPack::read(input, row + partner), cos = angles(rotation.cos, col);
        // Backward is the transpose, so a column gets its partner's sine and the opposite sign.
        const Floats sin = angles(rotation.sin, params.is_backward ? partner : col);
        TORCHLASS_UNROLL
        for (int i = 0; i < kPackWidth; ++i) {
          const bool is_first = rotation.interleaved ? i % 2 == 0 : col < partner;
          const float other = rotation.interleaved ? others[i ^ 1] : others[i];
          const float sine = rotation.interleaved && params.is_backward ? sin[i ^ 1] : sin[i];
          x[i] = fmaf(x[i], cos[i], other * (is_first != params.is_backward ? -sine : sine));
        }
      }
      AnyPack::write(output, output.offset(batch, head, position) + col, x);
    }
  }
}

}  // namespace torchlass::pass
