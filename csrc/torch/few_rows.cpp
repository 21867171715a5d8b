#include "few_rows.h"

#include <torch/library.h>

#include "activations.h"
#include "codebook.h"
#include "packed.h"
#include "row_pass.h"

namespace torchlass::binding {

namespace {

using Widths = c10::SymDimVector;

Widths rows_of_each(at::TensorList weights) {
  Widths widths;
  for (const at::Tensor& weight : weights) widths.push_back(weight.sym_size(0));
  return widths;
}

// What all these operators take after their weights.
struct Options {
  const c10::List<OptionalTensor>& biases;
  const OptionalTensor& norm_weight;
  std::optional<double> epsilon;
  double weight_offset;
  std::string_view activation;
  const OptionalTensor& residual;
  const OptionalTensor &cos, &sin;
  bool interleaved;
  int64_t head_width;

  bool is_gated() const { return !activation.empty(); }
  bool rotates(int layer = 0) const { return is_given(cos) && layer < 2; }

  std::vector<at::Tensor> checked_outputs(const at::Tensor& input, const Widths& widths) const {
    const size_t count = widths.size();
    TORCH_CHECK(count >= 1 && count <= 3 && biases.size() == count && (!is_gated() || count == 2),
                "torchlass: it takes 1 to 3 layers, or 2 with an activation, each with a place for "
                "its bias");
    const c10::SymInt rows = input.sym_numel() / input.sym_size(-1);
    TORCH_CHECK(rows > 0 && rows <= gemm::kMaxNormedRows, "torchlass: it takes 1 to 8 rows, got ",
                rows);
    TORCH_CHECK(epsilon || !is_given(norm_weight), "torchlass: a norm needs an epsilon");
    check_beside(input, "the norm's weight", norm_weight, input.sym_size(-1));
    if (is_given(norm_weight)) check_dtype("the norm's weight", *norm_weight, input.scalar_type());
    c10::SymDimVector sizes(input.sym_sizes());
    if (rotates()) {
      TORCH_CHECK(is_given(sin) && !is_gated() && count > 1 && cos->dim() == input.dim(),
                  "torchlass: the angles do not suit these layers");
      check_width("a head's width", head_width, 8, kMaxExtent);
      sizes.back() = head_width;
      check_beside(input, "cos", cos, sizes), check_beside(input, "sin", sin, sizes);
    }

    std::vector<at::Tensor> outputs;
    for (size_t i = 0; i < count; ++i) {
      const c10::SymInt cols = sizes.back() = widths[is_gated() ? 0 : i];
      const int64_t multiple = is_gated() ? 1 : rotates(i) ? head_width : 2;
      TORCH_CHECK(widths[i] == cols && cols > 0 && cols % multiple == 0,
                  "torchlass: a weight's rows must make whole pairs and heads, but it has ",
                  widths[i]);
      check_beside(input, "a bias", biases.get(i), cols);
      if (!is_gated() || i == 0) outputs.push_back(allocate(input, sizes, input.scalar_type()));
    }
    TORCH_CHECK(!is_given(residual) || count == 1, "torchlass: a residual is for one plain layer");
    check_beside(input, "the residual", residual, sizes);
    return outputs;
  }

  // `lower` describes a weight, when there is something to run.
  std::vector<at::Tensor> run(const at::Tensor& input, const Widths& widths, auto lower) const {
    std::vector<at::Tensor> outputs = checked_outputs(input, widths);
    if (input.is_meta()) return outputs;

    RowPass lowering(input);
    gemm::NormedLayers args{.rows = int(input.numel() / input.size(-1)),
                            .depth = int(input.size(-1)),
                            .count = int(widths.size()),
                            .input = lowering.folded(input),
                            .norm_weight = lowering.folded(norm_weight),
                            .residual = lowering.folded(residual),
                            .has_norm = epsilon.has_value(),
                            .epsilon = float(epsilon.value_or(0)),
                            .weight_offset = float(weight_offset),
                            .cos = lowering.folded(cos),
                            .sin = lowering.folded(sin),
                            .is_gated = is_gated()};
    if (is_gated()) args.activation = parse_activation(activation);
    for (int i = 0; i < args.count; ++i) {
      const int cols = checked_extent(widths[i].expect_int()), width = rotates(i) ? head_width : 0;
      args.layers[i] = {{},
                        lowering.folded(biases.get(i)),
                        lowering.folded(outputs[is_gated() ? 0 : i]),
                        is_gated() ? cols : cols / 2,
                        width && !interleaved ? width / 2 : 1,
                        width};
      lower(i, args.layers[i], lowering);
    }
    runtime::run_normed_layers(args, stream_if_on_cuda(input));
    return outputs;
  }
};

}  // namespace

std::vector<at::Tensor> few_rows_kernel(const at::Tensor& input, at::TensorList weights,
                                        const c10::List<OptionalTensor>& biases,
                                        const OptionalTensor& norm_weight,
                                        std::optional<double> epsilon, double weight_offset,
                                        std::string_view activation, const OptionalTensor& residual,
                                        const OptionalTensor& cos, const OptionalTensor& sin,
                                        bool interleaved, int64_t head_width) {
  check_dtype("the input", input, at::kBFloat16);
  TORCH_CHECK(input.dim() > 0, "torchlass: the input needs at least one dimension");
  check_width("the input's width", input.sym_size(-1), 8, kMaxExtent);
  for (const at::Tensor& weight : weights)
    check_operands(input, "a weight", weight, -1), check_matrix("a weight", weight);
  const Options options{biases,   norm_weight, epsilon, weight_offset, activation,
                        residual, cos,         sin,     interleaved,   head_width};
  return options.run(input, rows_of_each(weights),
                     [&](int i, gemm::NormedLayer& layer, RowPass& lowering) {
                       layer.weight = lowering.strided(weights[i]);
                     });
}

std::vector<at::Tensor> packed_few_rows_kernel(
    const at::Tensor& input, at::TensorList values, at::TensorList scales,
    const c10::List<OptionalTensor>& zero_points, int64_t bits,
    const c10::List<OptionalTensor>& biases, const OptionalTensor& norm_weight,
    std::optional<double> epsilon, double weight_offset, std::string_view activation,
    const OptionalTensor& residual, const OptionalTensor& cos, const OptionalTensor& sin,
    bool interleaved, int64_t head_width) {
  auto weights = packed_weights(input, values, scales, zero_points, bits, 2);
  check_width("the input's width", input.sym_size(-1), 32, kMaxExtent);
  const Options options{biases,   norm_weight, epsilon, weight_offset, activation,
                        residual, cos,         sin,     interleaved,   head_width};
  return options.run(input, rows_of_each(values), [&](int i, gemm::NormedLayer& layer, RowPass&) {
    layer.packing = weights[i].lower();
    const at::Tensor& bytes = weights[i].values;
    layer.weight = {
        const_cast<void*>(bytes.const_data_ptr()), type_of(input), {bytes.stride(0) / 2}};
  });
}

static std::vector<at::Tensor> codebook_few_rows_kernel(
    const at::Tensor& input, const c10::List<OptionalTensor>& tensors, at::IntArrayRef sizes,
    const c10::List<OptionalTensor>& biases, const OptionalTensor& norm_weight,
    std::optional<double> epsilon, double weight_offset, std::string_view activation,
    const OptionalTensor& residual, const OptionalTensor& cos, const OptionalTensor& sin,
    bool interleaved, int64_t head_width) {
  TORCH_CHECK(input.dim() > 0 && is_sixteen_bits(input.scalar_type()),
              "torchlass: the input needs 16 bits, and at least one dimension");
  check_width("the input's width", input.sym_size(-1), 32, kMaxExtent);
  std::vector<CodebookTensors> weights;
  Widths widths;
  for (size_t i = 0; i < biases.size(); ++i) {
    const CodebookTensors& weight = weights.emplace_back(tensors, sizes, i);
    check_same_device("a weight", weight.codes, input);
    TORCH_CHECK(input.sym_size(-1) == weight.depth && weight.table == weights[0].table,
                "torchlass: weights in one launch need the input's width, and the same table");
    widths.push_back(weight.rows);
  }
  const Options options{biases,   norm_weight, epsilon, weight_offset, activation,
                        residual, cos,         sin,     interleaved,   head_width};
  return options.run(input, widths, [&](int i, gemm::NormedLayer& layer, RowPass&) {
    layer.codebook = weights[i].lower();
  });
}

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  const auto define = [&](const char* name, const char* weights, auto kernel) {
    const std::string schema =
        c10::str(name, "(Tensor input, ", weights,
                 ", Tensor?[] biases, Tensor? norm_weight, float? epsilon, float weight_offset, "
                 "str activation, Tensor? residual, Tensor? cos, Tensor? sin, bool interleaved, "
                 "int head_width) -> Tensor[]");
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
    define_everywhere(library, name, kernel);
  };
  define("few_rows", "Tensor[] weights", TORCH_FN(few_rows_kernel));
  define("packed_few_rows", "Tensor[] values, Tensor[] scales, Tensor?[] zero_points, int bits",
         TORCH_FN(packed_few_rows_kernel));
  define("codebook_few_rows", "Tensor?[] tensors, int[] sizes", TORCH_FN(codebook_few_rows_kernel));
}

}  // namespace torchlass::binding
