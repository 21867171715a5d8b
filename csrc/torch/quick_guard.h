// Checks the commonest assumptions of a plan without running Python. If it says yes, the conditions
// that `_convert/site.py` writes out hold. If it says no, Python evaluates those.
#pragma once

#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

namespace torchlass::binding {

class QuickGuard {
 public:
  // It keeps what these tensors are like, but not the tensors.
  explicit QuickGuard(const std::vector<at::Tensor>& examples) {
    for (const at::Tensor& tensor : examples)
      facts_.push_back({tensor.scalar_type(), tensor.device(), at::DimVector(tensor.sizes())});
  }

  // Whether calling each module would run only its class's forward, and each tensor is plain and
  // like its example.
  bool holds(const pybind11::tuple& modules, const pybind11::tuple& tensors) const {
    for (const pybind11::handle module : modules) {
      if (!is_bare(module)) return false;
    }
    if (tensors.size() != facts_.size()) return false;
    auto facts = facts_.begin();
    for (const pybind11::handle tensor : tensors) {
      if (!THPVariable_CheckExact(tensor.ptr())) return false;
      if (!facts++->describe(THPVariable_Unpack(tensor.ptr()))) return false;
    }
    return true;
  }

 private:
  struct Facts {
    at::ScalarType dtype;
    at::Device device;
    at::DimVector sizes;

    bool describe(const at::Tensor& tensor) const {
      return tensor.layout() == at::kStrided && !tensor.is_nested() &&
             tensor.scalar_type() == dtype && tensor.device() == device &&
             tensor.sizes() == at::IntArrayRef(sizes);
    }
  };

  static bool is_bare(pybind11::handle module) {
    static const pybind11::handle hooks[] = {interned("_forward_hooks"),
                                             interned("_forward_pre_hooks"),
                                             interned("_backward_hooks"),
                                             interned("_backward_pre_hooks")},
                                  compiled = interned("_compiled_call_impl"),
                                  forward = interned("forward");
    const auto own = pybind11::reinterpret_steal<pybind11::object>(
        PyObject_GenericGetDict(module.ptr(), nullptr));
    if (!own) throw pybind11::error_already_set();
    for (const pybind11::handle name : hooks) {
      PyObject* const found = PyDict_GetItem(own.ptr(), name.ptr());
      if (!found || !PyDict_Check(found) || PyDict_Size(found) > 0) return false;
    }
    return !PyDict_GetItem(own.ptr(), forward.ptr()) &&
           pybind11::getattr(module, compiled).is_none();
  }

  static pybind11::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

  std::vector<Facts> facts_;
};

}  // namespace torchlass::binding
