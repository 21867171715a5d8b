// The pybind11 module: a quicker way into the operators than torch.ops, and the planner's hooks.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "operators.h"
#include "plan_cache.h"

namespace torchlass::binding {
namespace {

namespace py = pybind11;

ChosenPlan choose_in_python(int device, const Problem& problem, ConfigRequest config) {
  using Pair = std::pair<int, int>;
  using Caching = std::pair<int, bool>;
  // The fields of Python's Plan.
  using Plan = std::tuple<std::string, std::string, Pair, Pair, int, int, int, bool, Caching,
                          Caching, int, bool>;

  const py::gil_scoped_acquire gil;
  const auto [text, kernel, copies, cluster, cluster_splits, slices, band, column_bands, a, b,
              admit_next_steps, dynamic_tiles] =
      py::module_::import("torchlass._planner")
          .attr("plan")(device, problem, config.text, config.required)
          .cast<Plan>();
  const gemm::Schedule schedule{{cluster.first, cluster.second},
                                cluster_splits,
                                slices,
                                band,
                                column_bands,
                                {a.first, a.second},
                                {b.first, b.second},
                                admit_next_steps};
  return {runtime::make_plan(kernel, device, schedule, dynamic_tiles), Copy{copies.first},
          Copy{copies.second}, text};
}

void observe_in_python(const Problem& problem, const ChosenPlan& plan) {
  const py::gil_scoped_acquire gil;
  py::module_::import("torchlass._record").attr("note_kernel")(problem, plan.config);
}

Problem matmul_problem(const at::Tensor& input, const at::Tensor& other) {
  const MatmulOperands operands = matmul_operands(input, other);
  const at::Tensor &a = operands.a, &b = operands.b;
  const GemmCall call{.a = a, .b = b, .outputs = {a.new_empty_symint(product_sizes(a, b))}};
  return describe(call, lower(call).args);
}

// pybind11 converts lists to vectors, but not to views of them.
at::Tensor activated_linear_of_vectors(const at::Tensor& input, const at::Tensor& weight,
                                       const OptionalTensor& bias, const OptionalTensor& residual,
                                       OptionalDType out_dtype, std::string_view config,
                                       std::string_view activation,
                                       const std::vector<double>& scalars,
                                       const std::vector<at::Tensor>& row_vectors,
                                       const std::vector<at::Tensor>& column_vectors,
                                       const std::vector<at::Tensor>& tensors) {
  return ops::activated_linear(input, weight, bias, residual, out_dtype, config, activation,
                               scalars, row_vectors, column_vectors, tensors);
}

// Releases the GIL, as torch's own operators do, and turns C++ errors and warnings into Python's.
template <const auto& kOperator>
struct Released;

template <class Result, class... Args, Result (*kKernel)(Args...),
          const Operator<kKernel>& kOperator>
struct Released<kOperator> {
  static Result call(Args... args) { return kOperator(args...); }
  static auto function() { return torch::wrap_pybind_function_no_gil(call); }
};

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  set_python_hooks({choose_in_python, observe_in_python});

  module.def("linear", Released<ops::linear>::function());
  module.def("matmul", Released<ops::matmul>::function());
  module.def("addmm", Released<ops::addmm>::function());
  module.def("activated_linear", torch::wrap_pybind_function_no_gil(activated_linear_of_vectors));
  module.def("mlp", Released<ops::mlp>::function());
  module.def("matmul_into", torch::wrap_pybind_function_no_gil(matmul_into));
  module.def("addmm_into", torch::wrap_pybind_function_no_gil(addmm_into));
  module.def("matmul_problem", torch::wrap_pybind_function(matmul_problem));

  module.def("architectures", runtime::architectures);
  module.def("kernel_names", runtime::kernel_names);
  module.def("resident_clusters", runtime::resident_clusters);
  module.def("clear_plans", clear_plans);
  module.def("set_recording", set_recording);
}

}  // namespace torchlass::binding
