#include "tape.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/variable.h>

namespace torchlass::binding {
namespace {

struct Slot {
  c10::Storage storage;
  int64_t start = 0;
};

int64_t start_of(const at::Tensor& tensor) { return tensor.storage_offset() * tensor.itemsize(); }

void fill_blanks(const Tape::Step& step, const std::vector<Slot>& slots, torch::jit::Stack& stack) {
  int copied = -1;
  for (const auto& [position, item, view] : step.reads) {
    at::Tensor tensor = view_of(slots[view.slot].storage, slots[view.slot].start, view);
    if (item < 0) {
      stack[position] = std::move(tensor);
      continue;
    }
    if (std::exchange(copied, position) != position)
      stack[position] = stack[position].toList().copy();
    stack[position].toList().set(item, std::move(tensor));
  }
}

}  // namespace

at::Tensor view_of(c10::Storage storage, int64_t start, const Tape::View& view) {
  at::Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), view.keys, view.dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      view.sizes, view.strides, (start + view.offset) / int64_t(view.dtype.itemsize()));
  return tensor;
}

std::optional<std::string> layouts(const Tensors& given) {
  if (torch::autograd::AnomalyMode::is_enabled()) return std::nullopt;
  std::vector<int64_t> facts;
  std::vector<const void*> addresses;
  for (const at::Tensor& tensor : given) {
    if (at::isTensorSubclassLike(tensor) || tensor.is_nested() || !tensor.has_storage())
      return std::nullopt;
    addresses.push_back(tensor.const_data_ptr());
    const int64_t twin = std::ranges::find(addresses, addresses.back()) - addresses.begin();
    const bool is_trained_leaf = tensor.requires_grad() && tensor.is_leaf();
    const auto grad_dtype = is_trained_leaf ? tensor.grad_dtype() : std::nullopt;
    facts.insert(facts.end(), {int64_t(tensor.key_set().raw_repr()), tensor.get_device(),
                               int(tensor.scalar_type()), tensor.requires_grad(),
                               int(grad_dtype.value_or(tensor.scalar_type())),
                               start_of(tensor) % 16, twin, tensor.dim()});
    facts.insert(facts.end(), tensor.sizes().begin(), tensor.sizes().end());
    facts.insert(facts.end(), tensor.strides().begin(), tensor.strides().end());
  }
  return std::string(reinterpret_cast<const char*>(facts.data()), facts.size() * sizeof(int64_t));
}

Tensors Tape::replay(const Tensors& given) const {
  std::vector<Slot> memory(slots);
  for (size_t i = 0; i < given.size(); ++i) memory.at(i) = {given[i].storage(), start_of(given[i])};
  for (const int i : written) torch::autograd::impl::bump_version(given.at(i));

  // The casts of autocast are steps of their own.
  const c10::impl::ExcludeDispatchKeyGuard plain(
      c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  torch::jit::Stack stack;
  for (const Step& step : steps) {
    stack = step.arguments;
    fill_blanks(step, memory, stack);
    step.op.callBoxed(stack);
    for (const auto& [position, item, view] : step.makes) {
      const at::Tensor& made =
          (item < 0 ? stack[position] : stack[position].toListRef()[item]).toTensor();
      TORCH_CHECK(made.sizes() == view.sizes && made.strides() == view.strides &&
                      start_of(made) == view.offset,
                  "torchlass: ", step.op.operator_name(), " gave two layouts for like arguments");
      memory[view.slot].storage = made.storage();
    }
    stack.clear();
    for (const int slot : step.frees) memory[slot] = {};
  }

  Tensors found;
  for (const std::optional<View>& view : results) {
    found.push_back(view ? view_of(memory[view->slot].storage, memory[view->slot].start, *view)
                         : at::Tensor());
  }
  return found;
}

}  // namespace torchlass::binding
