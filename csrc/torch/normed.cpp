#include "normed.h"

#include <torch/library.h>

#include "activations.h"
#include "packed.h"
#include "row_pass.h"

namespace torchlass::binding {

namespace {

// What both operators take after their weights.
struct Options {
  const c10::List<OptionalTensor>& biases;
  const OptionalTensor& norm_weight;
  std::optional<double> epsilon;
  double weight_offset;
  std::string_view activation;
  const OptionalTensor& residual;
  at::TensorList later_weights;
  double later_epsilon, later_offset;
  const OptionalTensor &cos, &sin;
  bool interleaved;
  int64_t head_width;

  bool is_gated() const { return !activation.empty(); }
  bool rotates(int layer = 0) const { return is_given(cos) && layer < 2; }
  bool is_of_heads(int layer) const {
    return rotates() && later_weights[layer].sym_numel() == head_width;
  }
  // Whether the outputs need more than what a pair at a time allows.
  bool closes() const {
    return !later_weights.empty() || (rotates() && cos->sym_size(-1) != head_width);
  }

  // `weights` give the layers' widths.
  std::vector<at::Tensor> checked_outputs(const at::Tensor& input, at::TensorList weights) const {
    const size_t count = weights.size();
    TORCH_CHECK(count >= 1 && count <= 3 && biases.size() == count && (!is_gated() || count == 2),
                "torchlass: it takes 1 to 3 layers, or 2 with an activation, each with a place for "
                "its bias");
    const c10::SymInt rows = input.sym_numel() / input.sym_size(-1);
    TORCH_CHECK(rows > 0 && rows <= gemm::kMaxNormedRows, "torchlass: it takes 1 to 8 rows, got ",
                rows);
    TORCH_CHECK(epsilon || !is_given(norm_weight), "torchlass: a norm needs an epsilon");
    check_norm_weight(input, norm_weight, input.sym_size(-1));
    TORCH_CHECK(later_weights.size() <= (is_gated() ? 0 : std::min<size_t>(count, 2)),
                "torchlass: there are too many norms for these layers");
    c10::SymDimVector sizes(input.sym_sizes());
    if (rotates()) {
      TORCH_CHECK(is_given(sin) && !is_gated() && count > 1 && cos->dim() == input.dim(),
                  "torchlass: the angles do not suit these layers");
      check_width("a head's width", head_width, 8, closes() ? pass::kMaxHeadWidth : kMaxExtent);
      check_width("the number of angles", sizes.back() = cos->sym_size(-1),
                  closes() && !interleaved ? 16 : 8, head_width);
      check_beside(input, "cos", cos, sizes), check_beside(input, "sin", sin, sizes);
    }

    std::vector<at::Tensor> outputs;
    for (size_t i = 0; i < count; ++i) {
      const c10::SymInt cols = sizes.back() = weights[is_gated() ? 0 : i].sym_size(0);
      const int64_t multiple = is_gated() ? 1 : rotates(i) ? head_width : 2;
      TORCH_CHECK(weights[i].sym_size(0) == cols && cols > 0 && cols % multiple == 0,
                  "torchlass: a weight's rows must make whole pairs and heads, but it has shape ",
                  weights[i].sym_sizes());
      check_beside(input, "a bias", biases.get(i), cols);
      if (i < later_weights.size()) {
        const c10::SymInt width = is_of_heads(i) ? head_width : cols;
        check_width("a norm's width", width, 8, pass::kMaxRowWidth);
        check_norm_weight(input, later_weights[i], width);
      }
      if (!is_gated() || i == 0) outputs.push_back(allocate(input, sizes, input.scalar_type()));
    }
    TORCH_CHECK(!is_given(residual) || count == 1, "torchlass: a residual is for one plain layer");
    check_beside(input, "the residual", residual, sizes);
    if (is_given(residual) && closes()) check_dtype("the residual", *residual, input.scalar_type());
    return outputs;
  }

  // Takes the residual and the angles over from the layers.
  gemm::Closing close(gemm::NormedLayers& args, RowPass& lowering) const {
    gemm::Closing closing{};
    pass::Rotation& rotation = closing.rotation;
    if (rotates()) {
      rotation = {args.rows, 1,        int(head_width),      int(cos->size(-1)),  {},
                  args.cos,  args.sin, float(later_epsilon), float(later_offset), interleaved};
    }
    for (int i = 0; i < 2; ++i) {
      gemm::NormedLayer& layer = args.layers[i];
      if (rotates()) {
        pass::Rows heads = layer.output;
        heads.strides[1] = std::exchange(layer.head_width, 0);
        rotation.heads[i] = {int(2 * layer.pairs / head_width), heads, {}, heads};
      }
      if (size_t(i) >= later_weights.size()) continue;
      const pass::Rows weight = lowering.folded(later_weights[i]);
      if (is_of_heads(i)) {
        rotation.heads[i].weight = weight;
        continue;
      }
      closing.norms[i] = {.rows = args.rows,
                          .width = 2 * layer.pairs,
                          .input = layer.output,
                          .weight = weight,
                          .addend = std::exchange(args.residual, {}),
                          .output = layer.output,
                          .epsilon = float(later_epsilon),
                          .weight_offset = float(later_offset)};
    }
    return closing;
  }

  // `lower` describes a weight, when there is something to run.
  std::vector<at::Tensor> run(const at::Tensor& input, at::TensorList weights, auto lower) const {
    std::vector<at::Tensor> outputs = checked_outputs(input, weights);
    if (input.is_meta()) return outputs;

    RowPass lowering(input);
    gemm::NormedLayers args{.rows = int(input.numel() / input.size(-1)),
                            .depth = int(input.size(-1)),
                            .count = int(weights.size()),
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
      const int cols = checked_extent(weights[i].size(0)), width = rotates(i) ? head_width : 0;
      args.layers[i] = {{},
                        lowering.folded(biases.get(i)),
                        lowering.folded(outputs[is_gated() ? 0 : i]),
                        is_gated() ? cols : cols / 2,
                        width && !interleaved && !closes() ? width / 2 : 1,
                        width};
      lower(i, args.layers[i], lowering);
    }
    std::optional<gemm::Closing> closing;
    if (closes()) closing = close(args, lowering);
    runtime::run_normed_layers(args, closing, stream_if_on_cuda(input));
    return outputs;
  }
};

std::vector<at::Tensor> packed_rows_kernel(
    const at::Tensor& input, at::TensorList values, at::TensorList scales,
    const c10::List<OptionalTensor>& zero_points, int64_t bits,
    const c10::List<OptionalTensor>& biases, const OptionalTensor& norm_weight,
    std::optional<double> epsilon, double weight_offset, std::string_view activation,
    const OptionalTensor& residual, at::TensorList later_weights, double later_epsilon,
    double later_offset, const OptionalTensor& cos, const OptionalTensor& sin, bool interleaved,
    int64_t head_width) {
  auto weights = packed_weights(input, values, scales, zero_points, bits, 2);
  check_width("the input's width", input.sym_size(-1), 32, kMaxExtent);
  const Options options{biases,   norm_weight,   epsilon,       weight_offset, activation,
                        residual, later_weights, later_epsilon, later_offset,  cos,
                        sin,      interleaved,   head_width};
  return options.run(input, values, [&](int i, gemm::NormedLayer& layer, RowPass&) {
    layer.packing = weights[i].lower();
    const at::Tensor& bytes = weights[i].values;
    layer.weight = {
        const_cast<void*>(bytes.const_data_ptr()), type_of(input), {bytes.stride(0) / 2}};
  });
}

}  // namespace

std::vector<at::Tensor> normed_linears_kernel(
    const at::Tensor& input, at::TensorList weights, const c10::List<OptionalTensor>& biases,
    const OptionalTensor& norm_weight, std::optional<double> epsilon, double weight_offset,
    std::string_view activation, const OptionalTensor& residual, at::TensorList later_weights,
    double later_epsilon, double later_offset, const OptionalTensor& cos, const OptionalTensor& sin,
    bool interleaved, int64_t head_width) {
  check_dtype("the input", input, at::kBFloat16);
  TORCH_CHECK(input.dim() > 0, "torchlass: the input needs at least one dimension");
  check_width("the input's width", input.sym_size(-1), 8, kMaxExtent);
  for (const at::Tensor& weight : weights)
    check_operands(input, "a weight", weight, -1), check_matrix("a weight", weight);
  const Options options{biases,   norm_weight,   epsilon,       weight_offset, activation,
                        residual, later_weights, later_epsilon, later_offset,  cos,
                        sin,      interleaved,   head_width};
  return options.run(input, weights, [&](int i, gemm::NormedLayer& layer, RowPass& lowering) {
    layer.weight = lowering.strided(weights[i]);
  });
}

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  const auto define = [&](const char* name, const char* weights, auto kernel) {
    const std::string schema =
        c10::str(name, "(Tensor input, ", weights,
                 ", Tensor?[] biases, Tensor? norm_weight, float? epsilon, float weight_offset, "
                 "str activation, Tensor? residual, Tensor[] later_weights, float later_epsilon, "
                 "float later_offset, Tensor? cos, Tensor? sin, bool interleaved, int head_width) "
                 "-> Tensor[]");
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
    define_everywhere(library, name, kernel);
  };
  define("normed_linears", "Tensor[] weights", TORCH_FN(normed_linears_kernel));
  define("packed_rows", "Tensor[] values, Tensor[] scales, Tensor?[] zero_points, int bits",
         TORCH_FN(packed_rows_kernel));
}

}  // namespace torchlass::binding
