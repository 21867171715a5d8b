#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "accumulation.h"
#include "allocation.h"
#include "float8.h"
#include "grouped.h"

namespace torchlass::binding {
namespace {

void check_float8(const char* name, const at::Tensor& operand, const at::Tensor& scales,
                  const at::Tensor& a, int scale_rows) {
  const at::ScalarType type = operand.scalar_type();
  TORCH_CHECK(type == at::kFloat8_e4m3fn || type == at::kFloat8_e5m2, "torchlass: ", name,
              " must be float8_e4m3fn or float8_e5m2, but is ", type);
  TORCH_CHECK(operand.dim() > !operand.is_same(a) && operand.sym_size(-1) == a.sym_size(-1),
              "torchlass: the inner dimensions must match, but the shapes are ", a.sym_sizes(),
              " and ", operand.sym_sizes());
  check_same_device(name, operand, a), check_same_device("a scale", scales, a);
  check_dtype("a scale", scales, at::kFloat);
  if (scales.dim() == 1 || a.is_meta()) return;
  const bool is_a = operand.is_same(a) && scale_rows == 1;
  const int64_t rows =
      is_a ? c10::multiply_integers(a.sizes().slice(0, a.dim() - 1)) : operand.size(-2);
  TORCH_CHECK(scale_rows > 0 && scales.dim() == (is_a ? 2 : operand.dim()) &&
                  (scales.dim() == 2 || scales.size(0) == operand.size(0)) &&
                  scales.size(-2) * scale_rows >= rows &&
                  scales.size(-1) * kScaleBlock >= a.size(-1),
              "torchlass: scales of shape ", scales.sizes(), " do not cover ", name, " of shape ",
              operand.sizes());
}

// wgmma reads FP8 only along K.
at::Tensor as_aligned_rows(const at::Tensor& operand) {
  bool is_kept = operand.stride(-1) == 1 && uintptr_t(operand.const_data_ptr()) % 16 == 0;
  for (int dim = 0; dim + 1 < operand.dim(); ++dim) {
    const int64_t stride = operand.stride(dim);
    is_kept &= operand.size(dim) == 1 || (stride % 16 == 0 && stride >= operand.size(-1));
  }
  if (is_kept && (operand.dim() == 2 || operand.size(-1) % 16 == 0)) return operand;
  at::SymDimVector sizes(operand.sym_sizes());
  sizes.back() = round_up<int64_t>(operand.size(-1), 16);
  const at::Tensor padded = allocate(operand, sizes, operand.scalar_type());
  return padded.narrow(-1, 0, operand.size(-1)).copy_(operand);
}

// A step's strips are read in whole fours.
at::Tensor as_aligned_strips(const at::Tensor& scales, int64_t rows) {
  const int64_t padded = round_up<int64_t>(rows, 4);
  if (scales.size(0) >= padded && scales.stride(0) == 1 && scales.stride(1) % 4 == 0 &&
      uintptr_t(scales.const_data_ptr()) % 16 == 0)
    return scales;
  const at::Tensor copy = allocate(scales, {scales.size(1), padded}, at::kFloat).t();
  copy.narrow(0, 0, rows).copy_(scales.narrow(0, 0, rows));
  return copy;
}

// The kernels need a K, so an empty one becomes a step of zeros.
void prepare_operands(GemmCall& call, const GemmCall& first) {
  const bool is_empty = call.b.size(-1) == 0;
  const auto prepare = [&](at::Tensor& operand, at::Tensor& scales, bool has_strips, int64_t rows) {
    if (is_empty) {
      at::DimVector sizes(operand.sizes());
      sizes.back() = 16;
      operand = at::zeros(sizes, operand.options());
      if (scales.defined()) scales = scales.sum(-1, true);
    }
    operand = as_aligned_rows(operand);
    if (has_strips && scales.defined()) scales = as_aligned_strips(scales, rows);
  };
  if (&call == &first) prepare(call.a, call.a_scales, true, call.rows().expect_int());
  call.a = first.a, call.a_scales = first.a_scales;
  prepare(call.b, call.b_scales, call.family->scale_rows == 1, call.b.size(-2));
}

// Checks the tensors, and makes a call for each of `bs`. The caller adds the outputs.
GemmCalls scaled_calls(std::string_view name, const at::Tensor& a, const at::Tensor& a_scales,
                       at::TensorList bs, at::TensorList b_scales,
                       const c10::List<OptionalTensor>& biases, const OptionalTensor& source,
                       const OptionalTensor& ends, at::ScalarType dtype, std::string_view config) {
  const Family& family = find_family(name);
  TORCH_CHECK(family.scale_rows >= 0 && !bs.empty() && std::ssize(bs) <= family.segments_n &&
                  b_scales.size() == bs.size() && biases.size() <= bs.size(),
              "torchlass: ", name, " cannot take ", bs.size(), " FP8 weights with ",
              b_scales.size(), " scales");
  const at::ScalarType half = dtype == at::kFloat ? at::kBFloat16 : dtype;
  TORCH_CHECK(is_sixteen_bits(half) && family.outputs[0].resolve(half, false) == dtype,
              "torchlass: ", name, " cannot write ", dtype);
  const bool by_rows = a_scales.dim() == 1;
  TORCH_CHECK(by_rows == (family.scale_rows == 0), "torchlass: ", name,
              " cannot take scales of shape ", a_scales.sym_sizes());
  TORCH_CHECK(!is_given(source) || !family.sources.empty(), "torchlass: ", name,
              " takes no source");
  check_float8("a", a, a_scales, a, 1);

  GemmCalls calls(bs.size());
  for (size_t i = 0; i < bs.size(); ++i) {
    check_float8("b", bs[i], b_scales[i], a, family.scale_rows);
    TORCH_CHECK(bs[i].dim() == 2 + bool(ends) && (b_scales[i].dim() == 1) == by_rows &&
                    bs[i].scalar_type() == bs[0].scalar_type(),
                "torchlass: b of shape ", bs[i].sym_sizes(), " does not suit the other tensors");
    GemmCall& call = calls[i] = {.family = &family, .a = a, .b = bs[i]};
    call.sizes = c10::SymDimVector(a.sym_sizes());
    call.sizes.back() = bs[i].sym_size(-2);
    call.half_dtype = half, call.config = {config}, call.scalars.beta = 1;
    (by_rows ? call.column_vectors[0] : call.a_scales) = a_scales;
    (by_rows ? call.row_vectors[1] : call.b_scales) = b_scales[i];
    if (i < biases.size()) call.row_vectors[0] = or_undefined(biases[i]);
    call.sources[0] = or_undefined(source);
    if (!a.is_meta()) prepare_operands(call, calls[0]);
  }
  return calls;
}

}  // namespace

std::vector<at::Tensor> scaled_gemm_kernel(std::string_view name, const at::Tensor& a,
                                           const at::Tensor& a_scales, at::TensorList bs,
                                           at::TensorList b_scales,
                                           const c10::List<OptionalTensor>& biases,
                                           const OptionalTensor& source, const OptionalTensor& ends,
                                           at::ScalarType dtype, std::string_view config) {
  GemmCalls calls =
      scaled_calls(name, a, a_scales, bs, b_scales, biases, source, ends, dtype, config);
  std::vector<at::Tensor> outputs;
  for (GemmCall& call : calls) outputs.push_back(call.outputs[0] = allocate(a, call.sizes, dtype));
  execute_with_groups(calls, ends);
  return outputs;
}

void add_scaled_gemm_kernel(const at::Tensor& total, std::string_view name, const at::Tensor& a,
                            const at::Tensor& a_scales, const at::Tensor& b,
                            const at::Tensor& b_scales) {
  GemmCalls calls = scaled_calls(name, a, a_scales, b, b_scales, c10::List<OptionalTensor>(), total,
                                 {}, total.scalar_type(), "");
  check_total(total, calls[0].sizes, {a, a_scales, b, b_scales});
  calls[0].outputs[0] = total;
  execute(calls);
}

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  library.def(
      "scaled_gemm(str family, Tensor a, Tensor a_scales, Tensor[] bs, Tensor[] b_scales, "
      "Tensor?[] biases, Tensor? source, Tensor? ends, ScalarType dtype, str config) -> Tensor[]",
      {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  define_everywhere(library, "scaled_gemm", TORCH_FN(scaled_gemm_kernel));
  library.def(
      "add_scaled_gemm(Tensor(a!) total, str family, Tensor a, Tensor a_scales, Tensor b, "
      "Tensor b_scales) -> ()");
  define_everywhere(library, "add_scaled_gemm", TORCH_FN(add_scaled_gemm_kernel));
}

}  // namespace torchlass::binding
