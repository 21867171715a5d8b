#include <map>
#include <mutex>

#include "runtime.h"

namespace torchlass::runtime {
namespace {

// A user's Epilogue may add one at any time.
constinit std::mutex finishers_mutex;

std::map<std::string_view, const pass::Finisher*>& finishers() {
  static std::map<std::string_view, const pass::Finisher*> by_name;
  return by_name;
}

}  // namespace

const pass::Finisher& find_finisher(std::string_view family, DType dtype) {
  const std::string name = "finisher_" + std::string(family) + suffix_of(dtype);
  const std::lock_guard lock(finishers_mutex);
  const auto found = finishers().find(name);
  if (found == finishers().end())
    throw std::runtime_error("torchlass: the pass " + name + " is not in this build");
  return *found->second;
}

}  // namespace torchlass::runtime

torchlass::pass::FinisherRegistration::FinisherRegistration(std::span<const Finisher> finishers) {
  const std::lock_guard lock(runtime::finishers_mutex);
  for (const Finisher& finisher : finishers) runtime::finishers()[finisher.name] = &finisher;
}
