#include "logits.h"

#include <c10/core/DeviceGuard.h>

#include "plan_cache.h"
#include "row_pass.h"

namespace torchlass::binding {
namespace {

pass::Logits describe_logits(const at::Tensor& logits, const at::Tensor& targets,
                             const OptionalTensor& class_weights, float scale, float cap) {
  check_matrix("the logits", logits);
  TORCH_CHECK(logits.size(1) == 1 || logits.stride(1) == 1,
              "torchlass: each token's logits must be contiguous");
  return {
      matrix_view(logits), dense_data<int64_t>("the target", targets, logits, logits.size(0)),
      class_weights ? dense_data<float>("weight", *class_weights, logits, logits.size(1)) : nullptr,
      scale, cap};
}

}  // namespace

void head_gemm(std::string_view family, const at::Tensor& input, const at::Tensor& weight,
               const std::vector<OptionalTensor>& row_vectors,
               const std::vector<at::Tensor>& column_vectors, const std::vector<double>& scalars,
               const OptionalTensor& padded_out, const std::vector<at::Tensor>& reductions,
               const OptionalTensor& count) {
  GemmCalls calls{plain_call(input, weight, false)};
  GemmCall& call = calls[0];
  call.family = &find_family(family);
  call.outputs[0] = or_undefined(padded_out), call.padded_outputs = true;
  if (count) call.leading_rows = dense_data<int>("the count", *count, input, {});
  std::ranges::transform(row_vectors, call.row_vectors.items, or_undefined);
  std::ranges::copy(column_vectors, call.column_vectors.items);
  std::ranges::copy(scalars, call.scalars.user.items);
  std::ranges::copy(reductions, call.reductions.items);
  call.config.may_go_to_torch = reductions.size() == call.family->reductions.size();
  execute(calls);
}

void leading_gemm(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                  const at::Tensor& count, bool along_k, bool adds) {
  GemmCalls calls{plain_call(a, b, out.scalar_type() == at::kFloat)};
  GemmCall& call = calls[0];
  check_beside(a, "out", out, call.sizes);
  call.family = &find_family(!along_k            ? "leading_rows"
                             : call.float_output ? "leading_depth_float"
                                                 : "leading_depth");
  (along_k ? call.leading_depth : call.leading_rows) = dense_data<int>("the count", count, a, {});
  call.outputs[0] = out;
  if (adds) call.sources[0] = out, call.scalars.beta = 1;
  execute(calls);
}

at::Tensor target_products(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& targets) {
  check_operands(input, "the weight", weight, -1);
  const c10::DeviceGuard guard(input.device());
  at::Tensor result = allocate(input, {input.size(0)}, at::kFloat);
  runtime::target_products(kernel_dtype(input),
                           {matrix_view(input), matrix_view(weight).ref,
                            dense_data<int64_t>("the target", targets, input, input.size(0)),
                            result.mutable_data_ptr<float>()},
                           stream_if_on_cuda(input));
  return result;
}

void add_rows_into(const at::Tensor& out, const OptionalTensor& first,
                   const OptionalTensor& first_index, const OptionalTensor& first_factors,
                   const OptionalTensor& second, const OptionalTensor& second_index,
                   const OptionalTensor& second_factors) {
  const c10::DeviceGuard guard(out.device());
  const int64_t rows = first_index ? first_index->size(0) : out.size(0), width = out.size(1);
  bool is_aligned = width % 8 == 0;
  const auto matrix = [&](const at::Tensor& tensor) {
    check_kernel_dtype(tensor);
    TORCH_CHECK(
        tensor.dim() == 2 && tensor.size(1) == width && (width == 1 || tensor.stride(1) == 1),
        "torchlass: the rows must be contiguous, and equally long");
    is_aligned &=
        matrix_view(tensor).ref.rows_aligned_to(16 / tensor.element_size(), tensor.element_size());
    return pass::Rows{tensor.data_ptr(), type_of(tensor), {tensor.stride(0)}};
  };
  const auto term = [&](const OptionalTensor& tensor, const OptionalTensor& index,
                        const OptionalTensor& factors) -> pass::RowTerm {
    if (!tensor) return {};
    return {matrix(*tensor), index ? dense_data<int64_t>("the target", *index, out, rows) : nullptr,
            factors ? factors->const_data_ptr<float>() : nullptr,
            factors ? int(factors->expand({rows}).stride(0)) : 0};
  };
  runtime::add_rows(
      {checked_extent(rows),
       checked_extent(width),
       {term(first, first_index, first_factors), term(second, second_index, second_factors)},
       matrix(out),
       is_aligned},
      stream_if_on_cuda(out));
}

at::Tensor logit_statistics(const at::Tensor& logits, const at::Tensor& targets,
                            const OptionalTensor& class_weights, double scale, double cap) {
  const c10::DeviceGuard guard(logits.device());
  const pass::Logits described = describe_logits(logits, targets, class_weights, scale, cap);
  at::Tensor statistics = allocate(logits, {logits.size(0), 3}, at::kFloat);
  runtime::logit_statistics(kernel_dtype(logits), described, statistics.mutable_data_ptr<float>(),
                            stream_if_on_cuda(logits));
  return statistics;
}

void logit_gradient_into(const at::Tensor& padded_out, const at::Tensor& tokens,
                         const at::Tensor& logits, const at::Tensor& targets,
                         const OptionalTensor& class_weights, double scale, double cap) {
  const c10::DeviceGuard guard(logits.device());
  const pass::Logits described = describe_logits(logits, targets, class_weights, scale, cap);
  const float* fields = dense_data<float>("the gradient", tokens, logits, {logits.size(0), 4});
  runtime::logit_gradient(kernel_dtype(logits), described,
                          {reinterpret_cast<const pass::TokenGradient*>(fields),
                           {padded_out.mutable_data_ptr(), {0, padded_out.stride(0), 1}}},
                          stream_if_on_cuda(logits));
}

}  // namespace torchlass::binding
