// The operators that a function has run, to be run again on other tensors with no Python between.
//
// A tape knows memory by slots: the given tensors first, and then each storage that an operator
// made. It leaves out views, and makes each argument straight from its slot.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <variant>

namespace torchlass::binding {

// Among results, an undefined tensor stands for none.
using Tensors = std::vector<at::Tensor>;

struct Tape {
  struct View {
    int slot;
    // In bytes, from the slot's start.
    int64_t offset;
    c10::DimVector sizes, strides;
    caffe2::TypeMeta dtype;
    c10::DispatchKeySet keys;
  };

  // A tensor among an operator's arguments or results. `item` is its index in a list, or -1.
  struct Operand {
    int position, item;
    View view;
  };

  struct Step {
    c10::OperatorHandle op;
    // With blanks for the tensors in `reads`.
    std::vector<c10::IValue> arguments;
    std::vector<Operand> reads, makes;
    // The slots that nothing later needs.
    std::vector<int> frees;
  };

  int slots = 0;
  std::vector<Step> steps;
  std::vector<std::optional<View>> results;
  // The given tensors that it writes to.
  std::vector<int> written;

  // `given` must have the recorded tensors' `layouts`.
  Tensors replay(const Tensors& given) const;
};

// A key of everything about the tensors that a tape depends on, such as their shapes and strides.
// There is none if a tensor, such as a subclass, or anomaly mode rules a tape out.
std::optional<std::string> layouts(const Tensors& given);

at::Tensor view_of(c10::Storage storage, int64_t start, const Tape::View& view);

struct Recording {
  // With `keeps`, one more follows for each slot that was made: its bytes, if it is still alive.
  Tensors results;
  // Or why there is none: the function used memory that it was not given, say.
  std::variant<Tape, std::string> tape;
};

Recording record(const std::function<Tensors()>& function, const Tensors& given, bool keeps);

// Every launch calls this, so that a recording cannot miss one.
void note_launch();

}  // namespace torchlass::binding
