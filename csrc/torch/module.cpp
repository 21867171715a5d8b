// The pybind11 module: a quicker way into the operators than torch.ops, and the planner's hooks.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "accumulation.h"
#include "activations.h"
#include "adapters.h"
#include "branch.h"
#include "few_rows.h"
#include "gated_norm.h"
#include "gradients.h"
#include "graph.h"
#include "grouped.h"
#include "logits.h"
#include "operators.h"
#include "plan_cache.h"
#include "quick_guard.h"
#include "residual.h"
#include "row_nodes.h"
#include "tape.h"
#include "tokens.h"

namespace torchlass::binding {
namespace {

namespace py = pybind11;

// Never released, since Python may be gone by the time that statics are destroyed.
py::handle python_plan, python_note, python_announce;

// cuBLAS is slow on 16-bit rows that are not aligned, so it gets the same copies as a kernel.
ChosenPlan plan_in_torch(const Problem& problem, std::string reason) {
  const runtime::DType dtype{std::get<0>(problem)};
  const Copy copy = dtype < runtime::DType::kFloat32 ? Copy::kAlign : Copy::kNone;
  return {{}, copy, copy, std::move(reason), &runtime::find_finisher(std::get<11>(problem), dtype)};
}

// The planner answers with a Plan, or with its reason for going to torch.
ChosenPlan choose_in_python(int device, const Problem& problem, ConfigRequest config) {
  using Pair = std::pair<int, int>;
  using Caching = std::pair<int, bool>;
  // The fields of Python's Plan.
  using Plan = std::tuple<std::string, std::string, Pair, Pair, int, int, int, int, bool, Caching,
                          Caching, int, std::tuple<int, int, int>, bool>;

  const py::gil_scoped_acquire gil;
  const py::object answer = python_plan(device, problem, config.text, config.required);
  if (py::isinstance<py::str>(answer)) return plan_in_torch(problem, answer.cast<std::string>());
  const auto [text, kernel, copies, cluster, cluster_splits, slices, stream_parts, band,
              column_bands, a, b, admit_next_steps, staging, dynamic_tiles] = answer.cast<Plan>();
  const auto [stages, store_slots, source_slots] = staging;
  const gemm::Schedule schedule{.cluster = {cluster.first, cluster.second},
                                .cluster_splits = cluster_splits,
                                .slices = slices,
                                .band = band,
                                .column_bands = column_bands,
                                .a = {a.first, a.second},
                                .b = {b.first, b.second},
                                .admit_next_steps = admit_next_steps,
                                .stages = stages,
                                .slots = {store_slots, source_slots},
                                .stream = {stream_parts}};
  return {runtime::make_plan(kernel, device, schedule, dynamic_tiles), Copy{copies.first},
          Copy{copies.second}, text};
}

void observe_in_python(const Problem& problem, const ChosenPlan& plan) {
  const py::gil_scoped_acquire gil;
  (plan.finisher ? python_announce : python_note)(problem, plan.config);
}

void set_planner(py::object plan, py::object note, py::object announce) {
  python_plan = plan.release(), python_note = note.release(), python_announce = announce.release();
  set_python_hooks({choose_in_python, observe_in_python});
}

void define_family_from_spec(const std::string& name, const py::object& spec) {
  const auto major = [&](bool is_b) -> std::optional<Major> {
    const auto k_majors = spec.attr("k_majors")(is_b).cast<std::set<bool>>();
    if (k_majors.size() > 1) return std::nullopt;
    return k_majors.contains(true) ? Major::kK : Major::kMN;
  };
  const auto types = [&](const char* field) {
    static const std::map<std::string, TensorType> known{
        {"operand", {TensorType::kOperand}},
        {"output", {TensorType::kOutput}},
        {"float32", {TensorType::kFixed, at::kFloat}},
        {"int32_t", {TensorType::kFixed, at::kInt}},
        {"int64_t", {TensorType::kFixed, at::kLong}}};
    std::vector<TensorType> found;
    for (const auto& kind : spec.attr(field).cast<std::vector<std::string>>()) {
      TORCH_CHECK_VALUE(known.contains(kind), "torchlass: ", name, " has the unknown type ", kind);
      found.push_back(known.at(kind));
    }
    return found;
  };
  std::vector<runtime::Reduction> reductions;
  for (const auto& [of_rows, combine] :
       spec.attr("reductions").cast<std::vector<std::pair<bool, std::string>>>())
    reductions.push_back({of_rows, combine == "Max"});
  const auto number = [&](const char* field) { return spec.attr(field).cast<int>(); };
  define_family(
      {name, major(false), major(true), types("row_vectors"), types("column_vectors"),
       types("sources"), types("outputs"), reductions, bool(number("has_float_output")),
       number("stacked"), number("segments_k"), number("segments_n"), number("segments_m"),
       spec.attr("scale_rows").cast<std::optional<int>>().value_or(-1), bool(number("is_packed"))});
}

Problem matmul_problem(const at::Tensor& input, const at::Tensor& other) {
  const MatmulOperands operands = matmul_operands(input, other);
  GemmCalls calls{plain_call(operands.a, operands.b, false)};
  calls[0].outputs[0] = input.new_empty_symint(calls[0].sizes);
  return describe(calls[0], LoweredCalls(calls).segments[0]);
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

std::vector<at::Tensor> few_rows(const at::Tensor& input, const std::vector<at::Tensor>& weights,
                                 const std::vector<OptionalTensor>& biases,
                                 const OptionalTensor& norm_weight, std::optional<double> epsilon,
                                 double weight_offset, std::string_view activation,
                                 const OptionalTensor& residual, const OptionalTensor& cos,
                                 const OptionalTensor& sin, bool interleaved, int64_t head_width) {
  return ops::few_rows(input, weights, c10::List<OptionalTensor>(biases), norm_weight, epsilon,
                       weight_offset, activation, residual, cos, sin, interleaved, head_width);
}

std::vector<at::Tensor> packed_few_rows(
    const at::Tensor& input, const std::vector<at::Tensor>& values,
    const std::vector<at::Tensor>& scales, const std::vector<OptionalTensor>& zero_points,
    int64_t bits, const std::vector<OptionalTensor>& biases, const OptionalTensor& norm_weight,
    std::optional<double> epsilon, double weight_offset, std::string_view activation,
    const OptionalTensor& residual, const OptionalTensor& cos, const OptionalTensor& sin,
    bool interleaved, int64_t head_width) {
  return ops::packed_few_rows(input, values, scales, c10::List<OptionalTensor>(zero_points), bits,
                              c10::List<OptionalTensor>(biases), norm_weight, epsilon,
                              weight_offset, activation, residual, cos, sin, interleaved,
                              head_width);
}

// Each layer has the fields of dense::LayerBackward.
auto gradients_of_layers(const std::vector<std::tuple<OptionalTensor, OptionalTensor, OptionalDType,
                                                      OptionalDType, bool, OptionalTensor>>& given,
                         const OptionalTensor& input, bool may_join) {
  std::vector<dense::LayerBackward> layers;
  for (const auto& [grad, unrounded, of_weight, of_bias, is_transposed, total] : given)
    layers.push_back({grad, unrounded, of_weight, of_bias, is_transposed, total});
  return dense::layer_gradients(layers, input, may_join);
}

// Each row has the fields of Python's `Layer`. It returns nothing if one has an adapter.
Tensors branch_of_rows(const at::Tensor& input, const OptionalTensor& residual,
                       const OptionalTensor& norm_weight, const OptionalTensor& norm_bias,
                       const std::vector<py::tuple>& rows, const BranchParts& parts,
                       bool may_join) {
  Tensors weights;
  dense::Biases biases;
  for (const py::tuple& row : rows) {
    if (!row[2].is_none()) return {};
    weights.push_back(row[0].cast<at::Tensor>()), biases.push_back(row[1].cast<OptionalTensor>());
  }
  const py::gil_scoped_release no_gil;
  return branch(input, residual, norm_weight, norm_bias, weights, biases, parts, may_join);
}

void set_composed_gradients_in_python(py::object function) {
  set_composed_gradients([kept = function.release()](const auto&... arguments) {
    const py::gil_scoped_acquire gil;
    return kept(arguments...).template cast<std::vector<OptionalTensor>>();
  });
}

std::vector<at::Tensor> join_vectors_of_adapters(const std::vector<at::Tensor>& downs,
                                                 const std::vector<at::Tensor>& ups,
                                                 const std::vector<double>& scales,
                                                 at::ScalarType dtype) {
  return join_adapters(downs, ups, scales, dtype);
}

Tensors with_undefined(const std::vector<OptionalTensor>& tensors) {
  Tensors found(tensors.size());
  std::ranges::transform(tensors, found.begin(), or_undefined);
  return found;
}

void define_tapes(py::module& module) {
  py::class_<Tape>(module, "Tape", py::module_local())
      .def("replay", torch::wrap_pybind_function_no_gil([](const Tape& tape, const Tensors& given) {
             return tape.replay(given);
           }));
  module.def("layouts", torch::wrap_pybind_function([](const Tensors& given) {
               const std::optional<std::string> found = layouts(given);
               return found ? py::object(py::bytes(*found)) : py::none();
             }));
  module.def("record_tape", [](const py::function& function, const Tensors& given, bool keeps) {
    const auto run = [&] { return with_undefined(function().cast<std::vector<OptionalTensor>>()); };
    auto [results, tape] = record(run, given, keeps);
    return std::pair(std::move(results), std::move(tape));
  });
}

void define_graphs(py::module& module) {
  py::class_<Graph>(module, "Graph", py::module_local())
      .def("replay",
           torch::wrap_pybind_function_no_gil([](const Graph& graph) { graph.replay(); }));
  module.def("capture", [](int device, Graph::Pool pool, const py::function& launches) {
    return std::make_unique<Graph>(device, pool, [&] { launches(); });
  });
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
  module.def("set_planner", set_planner);
  module.def("define_family", torch::wrap_pybind_function(define_family_from_spec));

  module.def("linear", Released<ops::linear>::function());
  module.def("matmul", Released<ops::matmul>::function());
  module.def("addmm", Released<ops::addmm>::function());
  module.def("activated_linear", torch::wrap_pybind_function_no_gil(activated_linear_of_vectors));
  module.def("branch", torch::wrap_pybind_function(branch_of_rows));
  module.def("set_composed_gradients", set_composed_gradients_in_python);
  module.def("norm", torch::wrap_pybind_function_no_gil(recorded_norm));
  module.def("rope", torch::wrap_pybind_function_no_gil(recorded_rotation));
  module.def("residual", Released<ops::residual>::function());
  module.def("normed_residual", Released<ops::normed_residual>::function());
  module.def("matmul_into", torch::wrap_pybind_function_no_gil(matmul_into));
  module.def("addmm_into", torch::wrap_pybind_function_no_gil(addmm_into));
  module.def("matmul_problem", torch::wrap_pybind_function(matmul_problem));
  module.def("head_gemm", torch::wrap_pybind_function_no_gil(head_gemm));
  module.def("leading_gemm", torch::wrap_pybind_function_no_gil(leading_gemm));
  module.def("target_products", torch::wrap_pybind_function_no_gil(target_products));
  module.def("add_rows_into", torch::wrap_pybind_function_no_gil(add_rows_into));
  module.def("token_losses", torch::wrap_pybind_function_no_gil(token_losses));
  module.def("token_gradients", torch::wrap_pybind_function_no_gil(token_gradients));
  module.def("token_factors", torch::wrap_pybind_function_no_gil(token_factors));
  module.def("raise_shifts", torch::wrap_pybind_function_no_gil(raise_shifts));
  module.def("logit_statistics", torch::wrap_pybind_function_no_gil(logit_statistics));
  module.def("logit_gradient_into", torch::wrap_pybind_function_no_gil(logit_gradient_into));

  const py::call_guard<BelowAutogradIfOff> primitive;
  module.def("weight_copies", torch::wrap_pybind_function_no_gil(weight_copies));
  module.def("gemm", Released<ops::gemm>::function());
  const auto define_primitive = [&](const char* name, auto* function) {
    module.def(name, torch::wrap_pybind_function_no_gil(*function), primitive);
  };
  define_primitive("sum_of_products", dense::sum_of_products);
  define_primitive("project", dense::project);
  define_primitive("activate", dense::activate);
  define_primitive("through_activation", dense::through_activation);
  define_primitive("input_gradient", dense::input_gradient);
  define_primitive("layer_gradients", gradients_of_layers);
  define_primitive("weight_gradients", dense::weight_gradients);
  module.def("join_adapters", torch::wrap_pybind_function_no_gil(join_vectors_of_adapters),
             primitive);
  module.def("adapter_gradients", torch::wrap_pybind_function_no_gil(adapter_gradients), primitive);
  module.def("running_totals", torch::wrap_pybind_function(running_totals));
  module.def("accumulates_unseen", torch::wrap_pybind_function(accumulates_unseen));
  module.def("activation_backward", torch::wrap_pybind_function_no_gil(activation_backward));
  module.def("few_rows", torch::wrap_pybind_function_no_gil(few_rows), primitive);
  module.def("packed_few_rows", torch::wrap_pybind_function_no_gil(packed_few_rows), primitive);
  module.def("normalize", Released<ops::normalize>::function(), primitive);
  module.def("normalize_backward", Released<ops::normalize_backward>::function(), primitive);
  module.def("normalize_gated", Released<ops::normalize_gated>::function(), primitive);
  module.def("normalize_gated_backward", Released<ops::normalize_gated_backward>::function(),
             primitive);

  module.def("window_rows", window_rows);
  module.def("grouped_gemm", torch::wrap_pybind_function_no_gil(grouped_gemm));
  module.def("zero_rows_past", torch::wrap_pybind_function_no_gil(zero_rows_past));
  module.def("sort_choices", torch::wrap_pybind_function_no_gil(sort_choices));
  module.def("combine_slots", torch::wrap_pybind_function_no_gil(combine_slots));
  module.def("gate_rows", torch::wrap_pybind_function_no_gil(gate_rows));
  module.def("spread_tokens", torch::wrap_pybind_function_no_gil(spread_tokens));
  module.def("chosen_experts", torch::wrap_pybind_function_no_gil(chosen_experts));

  py::class_<QuickGuard>(module, "QuickGuard", py::module_local())
      .def(py::init<std::vector<at::Tensor>>())
      .def("holds", &QuickGuard::holds);
  define_tapes(module);
  define_graphs(module);

  module.def("architectures", runtime::architectures);
  py::class_<runtime::Card>(module, "Card", py::module_local()).def(py::init<int, int, int>());
  module.def("set_stand_in", runtime::set_stand_in);
  module.def("kernel_names", runtime::kernel_names);
  module.def("resident_clusters", runtime::resident_clusters);
  module.def("clear_plans", clear_plans);
  module.def("set_recording", set_recording);
}

}  // namespace torchlass::binding
