// Remembers what Python chose for each problem.
#pragma once

#include <memory>
#include <tuple>

#include "../runtime/runtime.h"
#include "gemm_call.h"

namespace torchlass::binding {

// The fields of Python's Problem, in order.
using Problem = std::tuple<int, int, int, int, int, bool, bool, bool, bool, bool, bool, std::string,
                           bool, bool, std::string, int, int, int, int, int>;

runtime::DType kernel_dtype(const at::Tensor& operand);
runtime::DType kernel_dtype(const GemmCall& call);

Problem describe(const GemmCall& call, const gemm::Arguments& first);

// What the kernel needs done to an operand first. See Python's Copy.
enum class Copy { kNone, kAlign, kFloatRows, kPieces };

struct ChosenPlan {
  runtime::Plan plan;
  Copy copy_a, copy_b;
  // The Config as text, or the reason for going to torch.
  std::string config;
  // If it is set, torch multiplies, and `plan` is empty.
  const pass::Finisher* finisher = nullptr;
};

// Calls into Python. The module sets them once, at import.
struct PythonHooks {
  ChosenPlan (*choose)(int device, const Problem&, ConfigRequest);
  void (*observe)(const Problem&, const ChosenPlan&);
};
void set_python_hooks(PythonHooks hooks);

void set_recording(bool enabled);
void clear_plans();

std::shared_ptr<const ChosenPlan> find_plan(int device, const Problem& problem,
                                            ConfigRequest config);

}  // namespace torchlass::binding
