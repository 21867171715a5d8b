// The 16-bit copies that the block's nodes multiply by, where the weights are float32.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/TracerMode.h>
#include <ATen/autocast_mode.h>

#include <map>
#include <mutex>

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

// Anything that traces has to see torch's own cast.
bool suits_cast_kernel(const at::Tensor& weight) {
  return !at::isTensorSubclassLike(weight) && !at::tracer::impl::is_dispatch_enabled() &&
         weight.scalar_type() == at::kFloat && weight.is_contiguous() && !weight.is_neg() &&
         weight.numel() > 0 && weight.numel() % 8 == 0 &&
         reinterpret_cast<uintptr_t>(weight.const_data_ptr()) % 16 == 0;
}

}  // namespace

std::vector<at::Tensor> weight_copies(const std::vector<OptionalTensor>& weights,
                                      at::ScalarType dtype) {
  TORCH_CHECK(weights.size() <= pass::kMaxCasts, "torchlass: too many tensors for one cast");
  const at::Tensor& first = weights.at(0).value();
  std::vector<at::Tensor> copies(weights.size());
  std::vector<size_t> chosen;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!is_given(weights[i]) || weights[i]->scalar_type() == dtype) continue;
    if (weights[i]->device() == first.device() && suits_cast_kernel(*weights[i])) {
      chosen.push_back(i);
    } else {
      copies[i] = weight_copy(*weights[i], dtype);
    }
  }
  if (chosen.empty()) return copies;

  // Threads may share a region's cache, and none may find a copy before its launch is queued.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const c10::DeviceGuard guard(first.device());
  const bool caches = at::autocast::is_autocast_enabled(first.device().type());
  at::Tensor owner;
  CopyCache* const cache = caches ? CopyCache::of_region(owner) : nullptr;
  const auto entry = [&](size_t i) -> at::Tensor& {
    const at::Tensor& weight = *weights[i];
    const bool is_kept = cache && weight.requires_grad() && weight.is_leaf() && !weight.is_view();
    return is_kept ? cache->entry(weight, dtype) : copies[i];
  };

  pass::Casts casts{};
  int count = 0;
  for (const size_t i : chosen) {
    if ((copies[i] = entry(i)).defined()) continue;
    const at::Tensor& weight = *weights[i];
    copies[i] = allocate(weight, weight.sym_sizes(), dtype);
    casts[count++] = {{const_cast<void*>(weight.const_data_ptr()), type_of(weight)},
                      {copies[i].mutable_data_ptr(), type_of(copies[i])},
                      weight.numel()};
  }
  if (count > 0) runtime::cast_tensors(casts, stream_if_on_cuda(first));
  for (const size_t i : chosen) entry(i) = copies[i];
  return copies;
}

}  // namespace torchlass::binding
