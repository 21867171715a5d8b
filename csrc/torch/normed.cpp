#include "normed.h"

#include <torch/library.h>

#include "activations.h"
#include "packed.h"
#include "row_pass.h"

namespace torchlass::binding {

namespace {

// `weights` give the layers' widths. `lower` describes one, when there is something to run.
std::vector<at::Tensor> run_layers(const at::Tensor& input, const OptionalTensor& norm_weight,
                                   std::optional<double> epsilon, double weight_offset,
                                   at::TensorList weights, const c10::List<OptionalTensor>& biases,
                                   const OptionalTensor& residual, std::string_view activation,
                                   const OptionalTensor& cos, const OptionalTensor& sin,
                                   bool interleaved, auto lower) {
  const bool is_gated = !activation.empty();
  const int count = weights.size();
  TORCH_CHECK(
      count >= 1 && count <= 3 && biases.size() == weights.size() && (!is_gated || count == 2),
      "torchlass: it takes 1 to 3 layers, or 2 with an activation, each with a place for its bias");
  const c10::SymInt rows = input.sym_numel() / input.sym_size(-1);
  TORCH_CHECK(rows > 0 && rows <= gemm::kMaxNormedRows, "torchlass: it takes 1 to 8 rows, got ",
              rows);
  check_beside(input, "the norm's weight", norm_weight, input.sym_size(-1));
  if (is_given(norm_weight)) check_dtype("the norm's weight", *norm_weight, input.scalar_type());
  c10::SymDimVector sizes(input.sym_sizes());
  if (is_given(cos)) {
    TORCH_CHECK(is_given(sin) && !is_gated && cos->dim() == input.dim(),
                "torchlass: the angles do not suit these layers");
    check_width("a head's width", sizes.back() = cos->sym_size(-1), 8, kMaxExtent);
    check_beside(input, "cos", cos, sizes), check_beside(input, "sin", sin, sizes);
  }

  std::vector<at::Tensor> outputs;
  for (int i = 0; i < count; ++i) {
    const c10::SymInt cols = weights[is_gated ? 0 : i].sym_size(0);
    TORCH_CHECK(weights[i].sym_size(0) == cols && cols > 0 &&
                    cols % (is_gated                 ? 1
                            : is_given(cos) && i < 2 ? cos->sym_size(-1)
                                                     : 2) ==
                        0,
                "torchlass: a weight's rows must make whole pairs and heads, but it has shape ",
                weights[i].sym_sizes());
    check_beside(input, "a bias", biases.get(i), cols);
    sizes.back() = cols;
    if (!is_gated || i == 0) outputs.push_back(allocate(input, sizes, input.scalar_type()));
  }
  TORCH_CHECK(!is_given(residual) || (count == 1 && !is_given(cos)),
              "torchlass: a residual is for one plain layer");
  check_beside(input, "the residual", residual, sizes);
  if (input.is_meta()) return outputs;

  RowPass lowering(input);
  gemm::NormedLayers args{.rows = int(rows.expect_int()),
                          .depth = int(input.size(-1)),
                          .count = count,
                          .input = lowering.folded(input),
                          .norm_weight = lowering.folded(norm_weight),
                          .residual = lowering.folded(residual),
                          .has_norm = epsilon.has_value(),
                          .epsilon = float(epsilon.value_or(0)),
                          .weight_offset = float(weight_offset),
                          .cos = lowering.folded(cos),
                          .sin = lowering.folded(sin),
                          .is_gated = is_gated};
  if (is_gated) args.activation = parse_activation(activation);
  for (int i = 0; i < count; ++i) {
    const int cols = checked_extent(weights[i].size(0)),
              head_width = is_given(cos) && i < 2 ? cos->size(-1) : 0;
    args.layers[i] = {{},
                      lowering.folded(biases.get(i)),
                      lowering.folded(outputs[is_gated ? 0 : i]),
                      is_gated ? cols : cols / 2,
                      head_width && !interleaved ? head_width / 2 : 1,
                      head_width};
    lower(i, args.layers[i], lowering);
  }
  runtime::run_normed_layers(args, stream_if_on_cuda(input));
  return outputs;
}

// With no epsilon there is no norm.
std::vector<at::Tensor> packed_rows_kernel(
    const at::Tensor& input, at::TensorList values, at::TensorList scales,
    const c10::List<OptionalTensor>& zero_points, int64_t bits,
    const c10::List<OptionalTensor>& biases, const OptionalTensor& residual,
    std::string_view activation, const OptionalTensor& norm_weight, std::optional<double> epsilon,
    double weight_offset, const OptionalTensor& cos, const OptionalTensor& sin, bool interleaved) {
  TORCH_CHECK(epsilon || !is_given(norm_weight), "torchlass: a norm needs an epsilon");
  auto weights = packed_weights(input, values, scales, zero_points, bits, 2);
  check_width("the input's width", input.sym_size(-1), 32, kMaxExtent);
  return run_layers(
      input, norm_weight, epsilon, weight_offset, values, biases, residual, activation, cos, sin,
      interleaved, [&](int i, gemm::NormedLayer& layer, RowPass&) {
        layer.packing = weights[i].lower();
        const at::Tensor& bytes = weights[i].values;
        layer.weight = {
            const_cast<void*>(bytes.const_data_ptr()), type_of(input), {bytes.stride(0) / 2}};
      });
}

}  // namespace

std::vector<at::Tensor> normed_linears_kernel(const at::Tensor& input,
                                              const OptionalTensor& norm_weight, double epsilon,
                                              double weight_offset, at::TensorList weights,
                                              const c10::List<OptionalTensor>& biases,
                                              std::string_view activation,
                                              const OptionalTensor& cos, const OptionalTensor& sin,
                                              bool interleaved) {
  check_dtype("the input", input, at::kBFloat16);
  TORCH_CHECK(input.dim() > 0, "torchlass: the input needs at least one dimension");
  check_width("the input's width", input.sym_size(-1), 8, pass::kMaxRowWidth);
  for (const at::Tensor& weight : weights)
    check_operands(input, "a weight", weight, -1), check_matrix("a weight", weight);
  return run_layers(input, norm_weight, epsilon, weight_offset, weights, biases, {}, activation,
                    cos, sin, interleaved, [&](int i, gemm::NormedLayer& layer, RowPass& lowering) {
                      layer.weight = lowering.strided(weights[i]);
                    });
}

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag, at::Tag::flexible_layout};
  library.def(
      "normed_linears(Tensor input, Tensor? norm_weight, float epsilon, float weight_offset, "
      "Tensor[] weights, Tensor?[] biases, str activation, Tensor? cos, Tensor? sin, "
      "bool interleaved) -> Tensor[]",
      tags);
  library.def(
      "packed_rows(Tensor input, Tensor[] values, Tensor[] scales, Tensor?[] zero_points, int "
      "bits, "
      "Tensor?[] biases, Tensor? residual, str activation, Tensor? norm_weight, float? epsilon, "
      "float weight_offset, Tensor? cos, Tensor? sin, bool interleaved) -> Tensor[]",
      tags);
  define_everywhere(library, "normed_linears", TORCH_FN(normed_linears_kernel));
  define_everywhere(library, "packed_rows", TORCH_FN(packed_rows_kernel));
}

}  // namespace torchlass::binding
