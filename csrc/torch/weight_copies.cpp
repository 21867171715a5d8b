// The 16-bit copies that the block's nodes multiply by, where the weights are float32.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/TracerMode.h>
#include <ATen/autocast_mode.h>

#include <map>
#include <mutex>

#include "gradients.h"
#include "operators.h"
#include "row_pass.h"

namespace torchlass::binding {
namespace {

// Like torch's cache of casts, which can only be filled by one launch for each tensor.
class CopyCache {
 public:
  // Each autocast region has its own. It hangs on an entry of torch's cache, and so ends with it.
  static CopyCache* of_region(at::Tensor& owner) {
    static const at::Tensor* const key = [] {
      const c10::InferenceMode outside(false);
      return new at::Tensor(at::empty({0}, at::kFloat).requires_grad_());
    }();
    owner = at::autocast::cached_cast(at::autocast::get_autocast_dtype(at::kCPU), *key, at::kCPU);
    if (owner.is_same(*key)) return nullptr;
    constexpr c10::DeleterFnPtr kDelete = [](void* cache) {
      delete static_cast<CopyCache*>(cache);
    };
    const c10::Storage& storage = owner.storage();
    if (!storage.data_ptr().get_context())
      storage.set_data_ptr_noswap({nullptr, new CopyCache, kDelete, at::kCPU});
    return static_cast<CopyCache*>(storage.data_ptr().get_context());
  }

  at::Tensor& entry(const at::Tensor& weight, at::ScalarType dtype) {
    return copies_[{WeakTensor(weight.getIntrusivePtr()), dtype}];
  }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  std::map<std::pair<WeakTensor, at::ScalarType>, at::Tensor> copies_;
};

bool has_castable_layout(const at::Tensor& weight) {
  return !weight.unsafeGetTensorImpl()->has_symbolic_sizes_strides() &&
         weight.scalar_type() == at::kFloat && weight.is_contiguous() && !weight.is_neg() &&
         weight.numel() > 0 && weight.numel() % 8 == 0;
}

// Modes and tracers would not see the launch.
bool suits_cast_kernel(const at::Tensor& weight) {
  return !at::isTensorSubclassLike(weight) && !at::tracer::impl::is_dispatch_enabled() &&
         has_castable_layout(weight) && is_dense_and_aligned(weight);
}

std::vector<at::Tensor> cast_weights_kernel(at::TensorList weights, at::ScalarType dtype) {
  TORCH_CHECK(!weights.empty() && weights.size() <= pass::kMaxCasts,
              "torchlass: a cast takes 1 to ", pass::kMaxCasts, " tensors, got ", weights.size());
  TORCH_CHECK(is_sixteen_bits(dtype), "torchlass: weights are cast to 16 bits, not to ", dtype);
  const c10::DeviceGuard guard(weights[0].device());
  std::vector<at::Tensor> copies;
  pass::Casts casts{};
  int count = 0;
  for (const at::Tensor& weight : weights) {
    check_same_device("a weight", weight, weights[0]);
    const at::Tensor& copy = copies.emplace_back(allocate(weight, weight.sym_sizes(), dtype));
    if (weight.is_meta()) continue;
    if (suits_cast_kernel(weight)) {
      casts[count++] = {{const_cast<void*>(weight.const_data_ptr()), type_of(weight)},
                        {copy.mutable_data_ptr(), type_of(copy)},
                        weight.numel()};
    } else {
      copy.copy_(weight);
    }
  }
  if (count > 0) runtime::cast_tensors(casts, stream_if_on_cuda(weights[0]));
  return copies;
}

constexpr Operator<cast_weights_kernel> cast_weights{"torchlass::cast_weights"};

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  library.def("cast_weights(Tensor[] weights, ScalarType dtype) -> Tensor[]",
              {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  define_everywhere(library, "cast_weights", TORCH_FN(cast_weights_kernel));
}

}  // namespace

std::vector<at::Tensor> weight_copies(const std::vector<OptionalTensor>& weights,
                                      at::ScalarType dtype) {
  const at::Tensor& first = weights.at(0).value();
  const bool is_compiling = first.key_set().has(c10::DispatchKey::Python);
  const auto suits = is_compiling ? has_castable_layout : suits_cast_kernel;
  std::vector<at::Tensor> copies(weights.size());
  std::vector<size_t> chosen;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!is_given(weights[i]) || weights[i]->scalar_type() == dtype) continue;
    if (weights[i]->device() == first.device() && suits(*weights[i])) {
      chosen.push_back(i);
    } else {
      copies[i] = weight_copy(*weights[i], dtype);
    }
  }
  if (chosen.empty()) return copies;

  const auto copy_chosen = [&] {
    const at::NoGradGuard outside_autograd;
    const BelowAutogradIfOff untracked;
    std::vector<at::Tensor> originals;
    for (const size_t i : chosen) originals.push_back(*weights[i]);
    const std::vector<at::Tensor> made = cast_weights(originals, dtype);
    for (size_t j = 0; j < chosen.size(); ++j) copies[chosen[j]] = made[j];
  };
  if (is_compiling) {
    copy_chosen();
    return copies;
  }

  // Threads may share a region's cache, and none may find a copy before its launch is queued.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const bool caches = at::autocast::is_autocast_enabled(first.device().type()) &&
                      at::autocast::is_autocast_cache_enabled();
  at::Tensor owner;
  CopyCache* const cache = caches ? CopyCache::of_region(owner) : nullptr;
  const auto entry = [&](size_t i) -> at::Tensor& {
    const at::Tensor& weight = *weights[i];
    const bool is_kept = cache && weight.requires_grad() && weight.is_leaf() && !weight.is_view();
    return is_kept ? cache->entry(weight, dtype) : copies[i];
  };
  std::erase_if(chosen, [&](size_t i) { return (copies[i] = entry(i)).defined(); });
  if (!chosen.empty()) copy_chosen();
  for (const size_t i : chosen) entry(i) = copies[i];
  return copies;
}

}  // namespace torchlass::binding
