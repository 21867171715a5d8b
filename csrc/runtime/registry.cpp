#include "torchlass/launch/registry.h"

#include <map>
#include <mutex>
#include <tuple>

#include "context.h"
#include "runtime.h"
#include "torchlass/core/status.h"

namespace torchlass::runtime {
namespace {

// A user's Epilogue may add kernels at any time.
constinit std::mutex registry_mutex;

std::map<std::string_view, const gemm::Kernel*>& registry() {
  static std::map<std::string_view, const gemm::Kernel*> kernels;
  return kernels;
}

const gemm::Kernel& find_kernel(std::string_view name) {
  const std::lock_guard lock(registry_mutex);
  const auto found = registry().find(name);
  if (found == registry().end()) {
    throw std::runtime_error("torchlass: the kernel " + std::string(name) +
                             " is on the menu but not in this build; install torchlass again");
  }
  return *found->second;
}

}  // namespace

std::vector<std::string> kernel_names() {
  const std::lock_guard lock(registry_mutex);
  std::vector<std::string> names;
  for (const auto& [name, kernel] : registry()) names.emplace_back(name);
  return names;
}

#define TORCHLASS_QUOTE(...) #__VA_ARGS__
#define TORCHLASS_QUOTE_VALUE(macro) TORCHLASS_QUOTE(macro)
std::string architectures() { return TORCHLASS_QUOTE_VALUE(TORCHLASS_ARCHITECTURES); }

bool has_hopper_kernels(int device) {
  return card_of(device).major == 9 && architectures().find("90") != std::string::npos;
}

int resident_clusters(std::string_view kernel, int device, int cluster_size) {
  static std::mutex mutex;
  static std::map<std::tuple<const gemm::Kernel*, int, int>, int> prepared;
  const gemm::Kernel& found = find_kernel(kernel);
  const std::lock_guard lock(mutex);
  int& resident = prepared[{&found, device, cluster_size}];
  if (resident == 0) {
    const WholeDevice whole_device(device);
    resident = found.prepare(cluster_size);
  }
  return resident;
}

void run_reference(std::string_view family, DType dtype, const gemm::Arguments& args) {
  find_kernel("reference_" + std::string(family) + suffix_of(dtype)).launch(args, {}, 0, nullptr);
}

Plan make_plan(std::string_view kernel, int device, const gemm::Schedule& schedule,
               bool dynamic_tiles) {
  const int size = schedule.cluster.row * schedule.cluster.col * schedule.cluster_splits;
  const int resident = resident_clusters(kernel, device, size);
  require(resident > 0, "this device has no room for a cluster of that size");
  return {&find_kernel(kernel), resident, schedule, dynamic_tiles};
}

}  // namespace torchlass::runtime

torchlass::gemm::Registration::Registration(std::span<const Kernel> kernels) {
  const std::lock_guard lock(runtime::registry_mutex);
  for (const Kernel& kernel : kernels) runtime::registry()[kernel.name] = &kernel;
}
