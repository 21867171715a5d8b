// Rotary embeddings of queries and keys, with their heads' RMSNorm, in one pass each way.
//
// A team of lanes has a few heads of one token, which share their angles.
#pragma once

#include "torchlass/core/divisor.h"
#include "torchlass/core/status.h"
#include "torchlass/pass/block_sum.h"
#include "torchlass/pass/head_lane.h"

namespace torchlass::pass {

struct RopeParams {
  static constexpr int kThreads = 256;

  // In backward, each block writes its partial sums to a row of its `of_weight`. See Shares.
  Rotation rotation;
  int lanes;
  // For queries, and then for keys. A task is one team's heads.
  Array<int, 2> blocks, tasks;
  Array<Divisor, 2> tasks_per_token;
  Divisor positions;

  // With a block for every few tasks.
  static RopeParams lower(const Rotation& rotation, int heads_per_task) {
    RopeParams params{.rotation = rotation,
                      .lanes = lanes_of_head(rotation.width),
                      .positions = Divisor(rotation.positions)};
    for (int side = 0; side < 2; ++side) {
      const int per_token = ceil_div(rotation.heads[side].count, heads_per_task);
      const int64_t tasks = int64_t{rotation.batches} * rotation.positions * per_token;
      require(tasks < 1 << 30, "a rotation may have fewer than 2**30 heads in all");
      params.tasks[side] = tasks, params.tasks_per_token[side] = Divisor(per_token);
      params.blocks[side] = ceil_div<int>(tasks, kThreads / params.lanes);
    }
    return params;
  }
};

// `Element` is the type of the heads and their gradients.
template <class Element>
class RopeLane : HeadLane {
 public:
  static constexpr int kHeads = std::is_same_v<Element, AnyType> ? 2 : 4;

  TORCHLASS_DEVICE explicit RopeLane(const RopeParams& params)
      : HeadLane(params.rotation, params.lanes),
        params_(params),
        side_(blockIdx.x >= params.blocks[0]),
        block_(blockIdx.x - side_ * params.blocks[0]),
        heads_(rotation_.heads[side_]) {}

  TORCHLASS_DEVICE void forward() const {
    for_each_task([&](const Task& task) {
      const Packs inputs = load(heads_.input, task);
      const Coefficients by = coefficients_of(task);
      TORCHLASS_UNROLL
      for (int head = 0; head < kHeads; ++head)
        store(task, head, rotated(inputs[head].widen(heads_.input), heads_.weight, by));
    });
  }

  TORCHLASS_DEVICE void backward() const {
    Floats of_weight{};
    for_each_task([&](const Task& task) {
      const Packs gradients = load(heads_.gradient, task), inputs = load(heads_.input, task);
      const auto [cos, sin, factors] = coefficients_of(task);
      TORCHLASS_UNROLL
      for (int head = 0; head < kHeads; ++head) {
        Floats dx = gradients[head].widen(heads_.gradient), turned;
        TORCHLASS_UNROLL
        for (int i = 0; i < kPackWidth; ++i) turned[i] = dx[i] * sin[i];
        turned = paired(turned);
        TORCHLASS_UNROLL
        for (int i = 0; i < kPackWidth && rotates(); ++i) dx[i] = fmaf(dx[i], cos[i], turned[i]);
        if (heads_.weight) {
          const Floats x = inputs[head].widen(heads_.input);
          Floats weighted;
          TORCHLASS_UNROLL
          for (int i = 0; i < kPackWidth; ++i) weighted[i] = dx[i] * factors[i];
          const float found[] = {mean(dot(x, x)), mean(dot(x, weighted))};
          // A head past the last is zeros, whose scale is infinite if there is no epsilon.
          const float scale = head < task.heads ? rsqrtf(found[0] + rotation_.epsilon) : 0;
          const float tilt = found[1] * scale * scale;
          TORCHLASS_UNROLL
          for (int i = 0; i < kPackWidth; ++i) {
            of_weight[i] = fmaf(dx[i], x[i] * scale, of_weight[i]);
            dx[i] = scale * fmaf(-tilt, x[i], weighted[i]);
          }
        }
        store(task, head, dx);
      }
    });
    if (heads_.of_weight) share(of_weight);
  }

 private:
  using Packs = Array<Pack<Element>, kHeads>;

  struct Task {
    int batch, position, first_head, heads;
  };

  // All lanes shuffle, so one that is past the last task or the head's end gets a task of no heads.
  TORCHLASS_DEVICE void for_each_task(auto body) const {
    const int shift = __ffs(params_.lanes) - 1, tasks = params_.tasks[side_],
              teams = RopeParams::kThreads >> shift;
    TORCHLASS_NO_UNROLL
    for (int first = block_ * teams; first < tasks; first += params_.blocks[side_] * teams) {
      const int index = first + (threadIdx.x >> shift);
      const auto [token, group] = params_.tasks_per_token[side_].divide(index);
      const auto [batch, position] = params_.positions.divide(token);
      const bool is_inside = index < tasks && col_ < rotation_.width;
      body(Task{batch, position, group * kHeads, is_inside ? heads_.count - group * kHeads : 0});
    }
  }

  TORCHLASS_DEVICE Packs load(const Rows& rows, const Task& task) const {
    const int64_t first = rows.offset(task.batch, task.first_head, task.position) + col_;
    Packs packs;
    TORCHLASS_UNROLL
    for (int i = 0; i < kHeads; ++i) packs[i].load(rows, first + rows.offset(0, i), i < task.heads);
    return packs;
  }

  TORCHLASS_DEVICE void store(const Task& task, int head, const Floats& values) const {
    const Rows& out = heads_.output;
    const int64_t first = out.offset(task.batch, task.first_head, task.position) + col_;
    if (head < task.heads) Pack<Element>::write(out, first + out.offset(0, head), values);
  }

  TORCHLASS_DEVICE Coefficients coefficients_of(const Task& task) const {
    return coefficients(heads_.weight, task.batch, task.position, task.heads > 0);
  }

  TORCHLASS_DEVICE void share(const Floats& own) const {
    __shared__ Floats of_threads[RopeParams::kThreads];
    of_threads[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x >= rotation_.width) return;
    float sum = 0;
    for (int thread = threadIdx.x / kPackWidth; thread < blockDim.x; thread += params_.lanes)
      sum += of_threads[thread][threadIdx.x % kPackWidth];
    const Rows& partials = heads_.of_weight;
    *reinterpret_cast<float*>(partials.at(partials.offset(block_) + threadIdx.x)) = sum;
  }

  const RopeParams& params_;
  int side_, block_;
  const Heads& heads_;
};

template <class Element, bool kBackward>
__global__ void __launch_bounds__(RopeParams::kThreads, kBackward ? 2 : 3)
    rotate(const __grid_constant__ RopeParams params) {
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();
  const RopeLane<Element> lane(params);
  kBackward ? lane.backward() : lane.forward();
}

}  // namespace torchlass::pass
