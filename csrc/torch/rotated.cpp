#include "rotated.h"

#include <torch/library.h>

#include "checks.h"
#include "row_pass.h"
#include "rows.h"

namespace torchlass::binding {
namespace {

constexpr int kLayers = 3, kRotated = 2;

at::Tensor aligned_bias(const OptionalTensor& bias) {
  if (!is_given(bias) || bias->is_meta()) return or_undefined(bias);
  return is_dense_and_aligned(*bias) ? *bias : bias->clone(at::MemoryFormat::Contiguous);
}

// Heads as the matrix that the GEMM writes.
at::Tensor by_token(const at::Tensor& heads) {
  const c10::SymInt cols = heads.sym_size(1) * heads.sym_size(3), positions = heads.sym_size(2);
  return heads.as_strided_symint({heads.sym_size(0), positions, cols}, {positions * cols, cols, 1});
}

}  // namespace

std::vector<at::Tensor> rotated_linears_kernel(const at::Tensor& input, at::TensorList weights,
                                               const c10::List<OptionalTensor>& biases,
                                               const at::Tensor& cos, const at::Tensor& sin,
                                               const OptionalTensor& query_weight,
                                               const OptionalTensor& key_weight, double epsilon,
                                               double weight_offset, bool keeps_unrotated,
                                               std::string_view config) {
  TORCH_CHECK(
      weights.size() == kLayers && biases.size() == kLayers && input.dim() == 3 && cos.dim() == 3,
      "torchlass: it takes three layers, and an input and angles of three dimensions");
  const c10::SymInt batches = input.sym_size(0), positions = input.sym_size(1),
                    width = cos.sym_size(2);
  const auto dtype = input.scalar_type();
  const bool has_floats = cos.scalar_type() == at::kFloat;
  TORCH_CHECK(is_sixteen_bits(dtype) && (cos.scalar_type() == dtype || has_floats),
              "torchlass: the input must have 16 bits, and the angles its dtype or float32");
  TORCH_CHECK(width == 64 || width == 128 || (width == 256 && !has_floats),
              "torchlass: a head's width must be 64, 128, or with 16-bit angles 256, got ", width);
  TORCH_CHECK(
      is_given(query_weight) == is_given(key_weight) && !(has_floats && is_given(key_weight)),
      "torchlass: the heads' norms need both weights, and angles of 16 bits");
  TORCH_CHECK(!keeps_unrotated || is_given(key_weight),
              "torchlass: there is no norm's input to keep");
  check_beside(input, "cos", cos, {cos.sym_size(0) == 1 ? 1 : batches, positions, width});
  check_beside(input, "sin", sin, cos.sym_sizes()), check_dtype("sin", sin, cos.scalar_type());
  const OptionalTensor* const norms[] = {&query_weight, &key_weight};
  for (const OptionalTensor* weight : norms) check_norm_weight(input, *weight, width);

  const Family& family = find_family(has_floats ? "rotated_float" : "rotated");
  GemmCalls calls(kLayers);
  std::vector<at::Tensor> results(kLayers + kRotated * keeps_unrotated);
  for (int i = 0; i < kLayers; ++i) {
    check_matrix("a weight", weights[i]);
    GemmCall& call = calls[i] = {.family = &family,
                                 .a = input,
                                 .b = weights[i],
                                 .sizes = product_sizes(input, weights[i]),
                                 .config = {config}};
    const c10::SymInt cols = call.sizes.back();
    check_width("a weight's rows", cols, i < kRotated ? width.guard_int(__FILE__, __LINE__) : 8,
                kMaxExtent);
    call.row_vectors[0] = aligned_bias(biases.get(i));
    if (i == kRotated) {
      call.outputs[0] = results[i] = allocate(input, call.sizes, dtype);
      continue;
    }
    for (size_t place = i; place < results.size(); place += kLayers)
      results[place] = empty_heads(input, {batches, cols / width, positions, width}, dtype);
    call.outputs[0] = by_token(results[i]);
  }
  if (input.is_meta() || input.size(0) * input.size(1) == 0) return execute(calls), results;

  RowPass lowering(input);
  const pass::Rows of_cos = lowering.folded(cos), of_sin = lowering.folded(sin);
  for (int i = 0; i < kRotated; ++i) {
    calls[i].rotation = {.width = int(cos.size(2)),
                         .positions = checked_extent(cos.size(0) * cos.size(1)),
                         .cos = of_cos,
                         .sin = of_sin,
                         .weight = lowering.folded(*norms[i]),
                         .epsilon = float(epsilon),
                         .weight_offset = float(weight_offset)};
    if (keeps_unrotated) {
      calls[i].rotation.unrotated = {
          results[kLayers + i].mutable_data_ptr(), type_of(input), {weights[i].size(0)}};
    }
  }
  execute(calls);
  return results;
}

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  library.def(
      "rotated_linears(Tensor input, Tensor[] weights, Tensor?[] biases, Tensor cos, Tensor sin, "
      "Tensor? query_weight, Tensor? key_weight, float epsilon, float weight_offset, "
      "bool keeps_unrotated, str config) -> Tensor[]",
      {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  define_everywhere(library, "rotated_linears", TORCH_FN(rotated_linears_kernel));
}

}  // namespace torchlass::binding
