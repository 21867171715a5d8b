#include "family.h"

#include <map>
#include <mutex>

namespace torchlass::binding {
namespace {

// A user's Epilogue may add one at any time.
std::mutex families_mutex;
std::map<std::string, const Family, std::less<>> families;

}  // namespace

void define_family(Family family) {
  const std::lock_guard lock(families_mutex);
  families.try_emplace(std::string(family.name), std::move(family));
}

const Family& find_family(std::string_view name) {
  const std::lock_guard lock(families_mutex);
  const auto found = families.find(name);
  TORCH_CHECK_VALUE(found != families.end() || !name.starts_with(kCustomPrefix),
                    "torchlass: the Epilogue ", name,
                    " is not defined in this process; create the "
                    "same Epilogue before running a program that was exported with it");
  TORCH_CHECK(found != families.end(), "torchlass: no family of kernels is named '", name, "'");
  return found->second;
}

}  // namespace torchlass::binding
