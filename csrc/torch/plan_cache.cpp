#include "plan_cache.h"

#include <ATen/Context.h>
#include <c10/util/env.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>

#include "checks.h"

namespace torchlass::binding {
namespace {

using Key = std::tuple<int, Problem, std::string, bool>;

constexpr size_t kMaxPlans = 1 << 14;

PythonHooks python;
std::atomic<bool> recording;
std::mutex plans_mutex;
std::unordered_map<Key, std::shared_ptr<const ChosenPlan>, c10::hash<Key>> plans;

std::shared_ptr<const ChosenPlan> cached(const Key& key) {
  const std::lock_guard lock(plans_mutex);
  const auto found = plans.find(key);
  return found == plans.end() ? nullptr : found->second;
}

// cuBLAS reads this variable, so torch's own setting does not show it.
bool environment_forbids_tf32() {
  static const bool forbids = c10::utils::get_env("NVIDIA_TF32_OVERRIDE") == "0";
  return forbids;
}

// If float16 accumulation is allowed, torch sums in float16, and refuses to give float32.
bool torch_sums_in_fp32(const Problem& problem) {
  return runtime::DType{std::get<0>(problem)} != runtime::DType::kFloat16 ||
         !at::globalContext().allowFP16AccumulationCuBLAS();
}

template <class Refs>
int count_given(const Refs& refs) {
  return std::ranges::count_if(refs.items, [](const auto& ref) { return bool(ref); });
}

// Rows that start on eight elements suit TMA in any type.
bool has_aligned_tensors(const epilogue::Arguments& io) {
  const auto all_suit = [&](const auto& refs, int cols) {
    return std::ranges::all_of(refs.items, [&](const auto& ref) {
      return !ref || epilogue::suits_tma(ref, cols, io.batches, sizeof(uint16_t));
    });
  };
  return all_suit(io.outputs, io.writable_cols()) && all_suit(io.sources, io.extent.col);
}

}  // namespace

// Like torch, each GEMM follows the precision that is set when it runs.
runtime::DType kernel_dtype(const at::Tensor& operand) {
  if (operand.scalar_type() == at::kHalf) return runtime::DType::kFloat16;
  if (operand.scalar_type() == at::kBFloat16) return runtime::DType::kBFloat16;
  check_kernel_dtype(operand);
  const auto precision =
      at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  return precision == at::Float32Precision::TF32 && !environment_forbids_tf32()
             ? runtime::DType::kTFloat32
             : runtime::DType::kFloat32;
}

runtime::DType kernel_dtype(const GemmCall& call) {
  if (!call.half_dtype) return kernel_dtype(call.a);
  return call.half_dtype == at::kHalf ? runtime::DType::kFloat16 : runtime::DType::kBFloat16;
}

Problem describe(const GemmCall& call, const gemm::Arguments& first) {
  const epilogue::Arguments& io = first.epilogue;
  const int bytes = call.a.element_size();
  // Segments along M are planned as one matrix, in which each fills whole pairs of tiles.
  constexpr int kSegmentRows = 256;
  const bool along_m = call.family->segments_m > 1;
  int64_t length = 0, depth = 0;
  bool a_aligned = true, b_aligned = true, out_aligned = true;
  for (int i = 0; i < first.segments; ++i) depth += first.depth(i);
  for (const gemm::Arguments* args = &first; args; args = args->beside) {
    const auto [m, n] = args->epilogue.extent;
    length += along_m ? round_up<int64_t>(m, kSegmentRows) : n;
    for (int i = 0; i < args->segments * call.family->stacked; ++i) {
      a_aligned &= is_aligned(args->operand(false, i), bytes);
      b_aligned &= is_aligned(args->operand(true, i), bytes);
    }
    out_aligned &= has_aligned_tensors(args->epilogue);
  }
  // Groups are planned as equal batches. Uneven rows waste more of their tiles, so they count as
  // more.
  int batches = io.batches, rows = along_m ? checked_extent(length) : io.extent.row;
  if (first.groups && call.b.dim() == 3) {
    batches = std::min(first.groups, rows);
    rows = checked_extent(ceil_div<int64_t>(int64_t{rows} + (batches > 1) * rows / 4, batches));
  } else if (first.groups) {
    depth = ceil_div<int64_t>(depth, first.groups);
  }
  const gemm::Arguments* const second = along_m ? nullptr : first.beside;
  return {static_cast<int>(kernel_dtype(call)),
          batches,
          rows,
          along_m ? io.extent.col : checked_extent(length),
          checked_extent(depth),
          first.a.major == Major::kK,
          first.b.major == Major::kK,
          a_aligned,
          b_aligned,
          out_aligned,
          io.float_output,
          call.family->name,
          io.batches > 1 && first.a.view.ref.stride.batch == 0,
          io.batches > 1 && first.b.view.ref.stride.batch == 0,
          std::string(call.activation),
          count_given(io.sources),
          count_given(io.outputs),
          second ? second->epilogue.extent.col : 0,
          second && second->beside ? second->beside->epilogue.extent.col : 0,
          first.segments};
}

void set_python_hooks(PythonHooks hooks) { python = hooks; }

void set_recording(bool enabled) { recording = enabled; }

void clear_plans() {
  const std::lock_guard lock(plans_mutex);
  plans.clear();
}

std::shared_ptr<const ChosenPlan> find_plan(int device, const Problem& problem,
                                            ConfigRequest config) {
  const Key key{device, problem, config.text, config.required && !config.text.empty()};
  std::shared_ptr<const ChosenPlan> plan = cached(key);
  if (!plan) {
    // Python takes the GIL, whose holder may be waiting for this lock, so it is not held here.
    plan = std::make_shared<const ChosenPlan>(python.choose(device, problem, config));
    const std::lock_guard lock(plans_mutex);
    if (plans.size() == kMaxPlans) plans.clear();
    plans.emplace(key, plan);
  }
  if (plan->finisher && !(config.may_go_to_torch && torch_sums_in_fp32(problem)))
    return find_plan(device, problem, {kAnyKernel});
  // Python knows whether `strict` is set.
  if (recording || plan->finisher) python.observe(problem, *plan);
  return plan;
}

}  // namespace torchlass::binding
