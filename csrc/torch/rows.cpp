#include "rows.h"

#include <torch/library.h>

#include "norm_call.h"
#include "rotation_call.h"

namespace torchlass::binding {

TwoTensors run_norm(const at::Tensor& input, const OptionalTensor& weight,
                    const OptionalTensor& bias, const OptionalTensor& addend, double epsilon,
                    double weight_offset, bool centers, OptionalDType dtype, bool for_backward) {
  return NormCall(input, weight, bias, addend, weight_offset, centers)
      .run(epsilon, dtype, for_backward, no_fusion);
}

TwoTensors normalize_kernel(const at::Tensor& input, const OptionalTensor& weight,
                            const OptionalTensor& bias, const OptionalTensor& addend,
                            double epsilon, double weight_offset, bool centers,
                            at::ScalarType dtype, bool for_backward) {
  return run_norm(input, weight, bias, addend, epsilon, weight_offset, centers, dtype,
                  for_backward);
}

FourTensors normalize_backward_kernel(const at::Tensor& grad, const at::Tensor& input,
                                      const at::Tensor& statistics, const OptionalTensor& weight,
                                      const OptionalTensor& bias, const OptionalTensor& addend,
                                      double weight_offset, bool centers, OptionalDType of_input,
                                      OptionalDType of_weight, OptionalDType of_bias,
                                      OptionalDType of_result) {
  return NormCall(input, weight, bias, addend, weight_offset, centers)
      .run_backward(grad, statistics, {of_input, of_weight, of_bias, of_result}, no_fusion);
}

TwoTensors rotate_kernel(const at::Tensor& query, const at::Tensor& key, const at::Tensor& cos,
                         const at::Tensor& sin, const OptionalTensor& query_weight,
                         const OptionalTensor& key_weight, double epsilon, double weight_offset,
                         bool interleaved, at::ScalarType dtype) {
  const RotationCall call{query,      key,     cos,           sin,        query_weight,
                          key_weight, epsilon, weight_offset, interleaved};
  call.check_alone();
  const at::Tensor new_query = call.empty_heads(query, dtype),
                   new_key = call.empty_heads(key, dtype);
  if (!query.is_meta() && query.numel() > 0) {
    RowPass lowering(query);
    pass::Rotation rotation = call.lower(lowering, new_query, new_key);
    rotation.heads[0].input = lowering.strided(query),
    rotation.heads[1].input = lowering.strided(key);
    runtime::rotate(rotation, stream_if_on_cuda(query));
  }
  return {new_query, new_key};
}

FourTensors rotate_backward_kernel(const at::Tensor& query_grad, const at::Tensor& key_grad,
                                   const OptionalTensor& query, const OptionalTensor& key,
                                   const at::Tensor& cos, const at::Tensor& sin,
                                   const OptionalTensor& query_weight,
                                   const OptionalTensor& key_weight, double epsilon,
                                   double weight_offset, bool interleaved, at::ScalarType dtype,
                                   OptionalDType of_weights) {
  const RotationCall call{query_grad, key_grad, cos,           sin,        query_weight,
                          key_weight, epsilon,  weight_offset, interleaved};
  call.check_alone();
  check_beside(query_grad, "the queries", query, query_grad.sym_sizes());
  check_beside(query_grad, "the keys", key, key_grad.sym_sizes());
  TORCH_CHECK(is_given(query) == is_given(query_weight) && is_given(key) == is_given(key_weight),
              "torchlass: a norm's backward needs both its input and its weight");
  const at::Tensor dquery = call.empty_heads(query_grad, dtype),
                   dkey = call.empty_heads(key_grad, dtype);
  const auto gradient_of = [&](const OptionalTensor& weight) {
    return empty_if(is_given(weight) ? of_weights : std::nullopt, query_grad.sym_size(3),
                    query_grad);
  };
  const at::Tensor dquery_weight = gradient_of(query_weight), dkey_weight = gradient_of(key_weight);
  if (query_grad.is_meta()) return {dquery, dkey, dquery_weight, dkey_weight};
  if (query_grad.numel() == 0) return {dquery, dkey, dquery_weight.zero_(), dkey_weight.zero_()};

  RowPass lowering(query_grad);
  pass::Rotation rotation = call.lower(lowering, dquery, dkey);
  auto& [queries, keys] = rotation.heads.items;
  queries.input = lowering.strided(query), keys.input = lowering.strided(key);
  queries.gradient = lowering.strided(query_grad), keys.gradient = lowering.strided(key_grad);
  queries.of_weight = lowering.strided(dquery_weight),
  keys.of_weight = lowering.strided(dkey_weight);
  runtime::rotate_backward(rotation, lowering.scratch(), stream_if_on_cuda(query_grad));
  return {dquery, dkey, dquery_weight, dkey_weight};
}

namespace {

void register_row_kernels(torch::Library& library) {
  library.impl("normalize", TORCH_FN(normalize_kernel));
  library.impl("normalize_backward", TORCH_FN(normalize_backward_kernel));
  library.impl("rotate", TORCH_FN(rotate_kernel));
  library.impl("rotate_backward", TORCH_FN(rotate_backward_kernel));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag, at::Tag::flexible_layout};
  library.def(
      "normalize(Tensor input, Tensor? weight, Tensor? bias, Tensor? addend, float epsilon, "
      "float weight_offset, bool centers, ScalarType dtype, bool for_backward) -> (Tensor, Tensor)",
      tags);
  library.def(
      "normalize_backward(Tensor grad, Tensor input, Tensor statistics, Tensor? weight, "
      "Tensor? bias, Tensor? addend, float weight_offset, bool centers, ScalarType? of_input, "
      "ScalarType? of_weight, ScalarType? of_bias, ScalarType? of_result) -> (Tensor, Tensor, "
      "Tensor, Tensor)",
      tags);
  library.def(
      "rotate(Tensor query, Tensor key, Tensor cos, Tensor sin, Tensor? query_weight, "
      "Tensor? key_weight, float epsilon, float weight_offset, bool interleaved, ScalarType dtype) "
      "-> (Tensor, Tensor)",
      tags);
  library.def(
      "rotate_backward(Tensor query_grad, Tensor key_grad, Tensor? query, Tensor? key, Tensor cos, "
      "Tensor sin, Tensor? query_weight, Tensor? key_weight, float epsilon, float weight_offset, "
      "bool interleaved, ScalarType dtype, ScalarType? of_weights) -> (Tensor, Tensor, Tensor, "
      "Tensor)",
      tags);
}

TORCH_LIBRARY_IMPL(torchlass, CPU, library) { register_row_kernels(library); }
TORCH_LIBRARY_IMPL(torchlass, CUDA, library) { register_row_kernels(library); }
TORCH_LIBRARY_IMPL(torchlass, Meta, library) { register_row_kernels(library); }

}  // namespace torchlass::binding
