// Makes a tape, by watching the dispatcher as a profiler does.
#include <ATen/autocast_mode.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <map>

#include "tape.h"

namespace torchlass::binding {
namespace {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// The bytes of its storage that a tensor spans.
std::pair<int64_t, int64_t> span_of(const at::Tensor& tensor) {
  int64_t last = tensor.storage_offset();
  for (int dim = 0; dim < tensor.dim(); ++dim) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  return {tensor.storage_offset() * tensor.itemsize(), (last + 1) * tensor.itemsize()};
}

// Calls `visit(position, item, tensor)`. It returns whether all the values are tensors or none.
bool for_each_tensor(c10::ArrayRef<const c10::IValue> values, auto visit) {
  bool are_tensors = true;
  const auto one = [&](int position, int item, const c10::IValue& value) {
    are_tensors &= value.isTensor() || value.isNone();
    if (value.isTensor() && value.toTensor().defined()) visit(position, item, value.toTensor());
  };
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values[i].isList()) {
      one(i, -1, values[i]);
      continue;
    }
    int item = 0;
    for (const c10::IValue& value : values[i].toListRef()) one(i, item++, value);
  }
  return are_tensors;
}

class Recorder {
 public:
  explicit Recorder(const Tensors& given) : given_(given), device_(given.at(0).device().type()) {
    for (const at::Tensor& tensor : given) {
      versions_.push_back(version_of(tensor));
      slots_.emplace(tensor.storage().unsafeGetStorageImpl(), tape_.slots++);
    }
  }

  void spoil(const char* why) {
    if (!obstacle_.empty()) return;
    obstacle_ =
        tape_.steps.empty() ? why : c10::str(why, ", at ", tape_.steps.back().op.operator_name());
  }
  bool is_in_operator() const { return open_; }

  void enter(const at::RecordFunction& call) {
    if (open_ || !obstacle_.empty()) return;
    const auto name = call.operator_name();
    const auto op = name ? c10::Dispatcher::singleton().findOp(*name) : std::nullopt;
    if (!op || only_calls_others(*op)) return;
    if (op->hasTag(at::Tag::dynamic_output_shape)) return spoil("a shape depends on values");

    open_ = &call;
    const auto inputs = call.inputs().slice(call.inputs().size() - op->schema().arguments().size());
    Tape::Step& step = tape_.steps.emplace_back(*op);
    for (const c10::IValue& input : inputs)
      step.arguments.push_back(input.isList() ? input.toList().copy() : input);
    for_each_tensor(inputs, [&](int position, int item, const at::Tensor& tensor) {
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
      // Only its shape matters, but a view of an empty tensor may keep much alive.
      const bool is_empty = tensor.numel() == 0 && !op->schema().is_mutable();
      const at::Tensor blank = is_empty ? at::empty_like(tensor.tensor_data()) : at::Tensor();
      if (item < 0) {
        step.arguments[position] = blank;
      } else {
        step.arguments[position].toList().set(item, blank);
      }
      if (!is_empty) step.reads.push_back({position, item, find(tensor)});
    });
  }

  void leave(const at::RecordFunction& call) {
    if (open_ != &call) return;
    open_ = nullptr;
    Tape::Step& step = tape_.steps.back();
    const c10::FunctionSchema& schema = step.op.schema();
    const size_t count = schema.returns().size();
    if (call.outputs().size() < count) return spoil("an operator failed");
    const c10::ArrayRef<const c10::IValue> outputs(
        call.outputs().data() + call.outputs().size() - count, count);
    const bool are_tensors =
        for_each_tensor(outputs, [&](int position, int item, const at::Tensor& tensor) {
          c10::StorageImpl* const storage = tensor.storage().unsafeGetStorageImpl();
          if (tensor.numel() == 0 || slots_.contains(storage)) return;
          made_.push_back(tensor.storage().getWeakStorageImpl());
          slots_.emplace(storage, tape_.slots++);
          step.makes.push_back({position, item, find(tensor)});
        });
    if (!are_tensors) spoil("the host reads a value");
    const bool is_view = step.makes.empty() && count > 0 && !schema.is_mutable();
    if (is_view) tape_.steps.pop_back();
  }

  void append_survivors(Tensors& results) const {
    for (const WeakStorage& weak : made_) {
      const c10::Storage storage(weak.lock());
      results.push_back(storage ? bytes_of(storage) : at::Tensor());
    }
  }

  std::variant<Tape, std::string> finish(const Tensors& results) {
    for (const at::Tensor& result : results)
      tape_.results.push_back(result.defined() ? std::optional(find(result)) : std::nullopt);
    if (!obstacle_.empty()) return obstacle_;
    for (size_t i = 0; i < given_.size(); ++i) {
      if (version_of(given_[i]) != versions_[i]) tape_.written.push_back(i);
    }
    std::vector<bool> is_needed(tape_.slots);
    for (const auto& view : tape_.results) {
      if (view) is_needed[view->slot] = true;
    }
    for (auto step = tape_.steps.rbegin(); step != tape_.steps.rend(); ++step) {
      for (const auto* operands : {&step->reads, &step->makes}) {
        for (const Tape::Operand& operand : *operands) {
          if (!is_needed[operand.view.slot]) step->frees.push_back(operand.view.slot);
          is_needed[operand.view.slot] = true;
        }
      }
    }
    return std::move(tape_);
  }

 private:
  static int64_t version_of(const at::Tensor& tensor) {
    return tensor.is_inference() ? 0 : tensor._version();
  }

  static at::Tensor bytes_of(const c10::Storage& storage) {
    const auto options = at::device(storage.device()).dtype(at::kByte);
    const c10::DispatchKeySet keys(options.computeDispatchKey());
    return view_of(storage, 0, {0, 0, {int64_t(storage.nbytes())}, {1}, options.dtype(), keys});
  }

  // Whether the operator is a composite, or autocast's wrapper. Those that it calls are then
  // recorded in its place, since backward may need their results.
  bool only_calls_others(const c10::OperatorHandle& op) const {
    using c10::DispatchKey;
    const DispatchKey autocast = at::autocast::get_autocast_dispatch_key_from_device_type(device_);
    if (at::autocast::is_autocast_enabled(device_) && op.hasKernelForDispatchKey(autocast))
      return true;
    return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
           !op.hasKernelForDispatchKey(device_ == c10::kCUDA ? DispatchKey::CUDA
                                                             : DispatchKey::CPU);
  }

  Tape::View find(const at::Tensor& tensor) {
    int slot = -1;
    int64_t start = 0;
    const auto [low, high] = span_of(tensor);
    const auto [first, end] = slots_.equal_range(tensor.storage().unsafeGetStorageImpl());
    for (auto each = first; each != end; ++each) {
      if (each->second < std::ssize(given_)) {
        const auto [own_low, own_high] = span_of(given_[each->second]);
        if (low < own_low || high > own_high) continue;
        // Tensors that start together do so in every replay, but others need not overlap there.
        if (slot >= 0 && own_low != start) spoil("given tensors overlap");
        start = own_low;
      }
      slot = each->second;
    }
    if (slot < 0) spoil("a tensor was not given");
    return {slot,
            low - start,
            c10::DimVector(tensor.sizes()),
            c10::DimVector(tensor.strides()),
            tensor.dtype(),
            tensor.key_set()};
  }

  const Tensors& given_;
  c10::DeviceType device_;
  std::vector<int64_t> versions_;
  // Weak references let a storage free its memory, but keep a later one from taking its address.
  std::vector<WeakStorage> made_;
  std::multimap<const c10::StorageImpl*, int> slots_;
  // The operator that is being recorded. What it calls is its own business.
  const at::RecordFunction* open_ = nullptr;
  std::string obstacle_;
  Tape tape_;
};

// Backward is recorded too: when it is started inside another backward, it stays on that thread.
thread_local Recorder* active = nullptr;

// torch would swallow an exception, and go on.
template <auto kMethod>
void notify(const at::RecordFunction& call) {
  try {
    if (active) (active->*kMethod)(call);
  } catch (const std::exception& error) {
    active->spoil(error.what());
  }
}

}  // namespace

Recording record(const std::function<Tensors()>& function, const Tensors& given, bool keeps) {
  Recorder recorder(given);
  Tensors results;
  {
    Recorder* const outer = std::exchange(active, &recorder);
    if (outer) outer->spoil("another recording began");
    const auto enter = [](const at::RecordFunction& call) {
      notify<&Recorder::enter>(call);
      return std::unique_ptr<at::ObserverContext>();
    };
    const auto leave = [](const at::RecordFunction& call, at::ObserverContext*) {
      notify<&Recorder::leave>(call);
    };
    const at::CallbackHandle handle =
        at::addThreadLocalCallback(at::RecordFunctionCallback(enter, leave)
                                       .needsInputs(true)
                                       .needsOutputs(true)
                                       .scopes({at::RecordScope::FUNCTION}));
    const auto stop = c10::make_scope_exit([&] { at::removeCallback(handle), active = outer; });
    results = function();
  }
  if (keeps) recorder.append_survivors(results);
  return {results, recorder.finish(results)};
}

void note_launch() {
  if (active && !active->is_in_operator()) active->spoil("a launch is in no operator");
}

}  // namespace torchlass::binding
