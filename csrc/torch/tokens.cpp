#include "tokens.h"

#include "logits.h"
#include "row_pass.h"

namespace torchlass::binding {
namespace {

pass::Strided per_token(const OptionalTensor& values, const at::Tensor& like) {
  if (!values) return {};
  check_beside(like, "a value for each token", values, like.sym_sizes());
  return {values->const_data_ptr<float>(), values->stride(0)};
}

pass::Tokens describe_tokens(const TokenFields& fields) {
  const auto& [at_target, shift, others, weighted, target_weights, is_counted, total, scale, cap] =
      fields;
  return {per_token(at_target, at_target),
          per_token(shift, at_target),
          per_token(others, at_target),
          per_token(weighted, at_target),
          per_token(target_weights, at_target),
          dense_data<bool>("the mask", is_counted, at_target, at_target.size(0)),
          total ? dense_data<float>("the smoothing", *total, at_target, {}) : nullptr,
          float(scale),
          float(cap)};
}

void run_over(const at::Tensor& like, const pass::TokenPass& pass) {
  const c10::DeviceGuard guard(like.device());
  runtime::run_tokens(pass, checked_extent(like.size(0)), stream_if_on_cuda(like));
}

at::Tensor float_per_token(const TokenFields& tokens) {
  const at::Tensor& like = std::get<0>(tokens);
  return allocate(like, {like.size(0)}, at::kFloat);
}

}  // namespace

at::Tensor token_losses(const TokenFields& tokens) {
  at::Tensor losses = float_per_token(tokens);
  run_over(losses, pass::TokenLosses{describe_tokens(tokens), losses.mutable_data_ptr<float>()});
  return losses;
}

at::Tensor token_gradients(const TokenFields& tokens, const at::Tensor& grad) {
  const at::Tensor& like = std::get<0>(tokens);
  at::Tensor results = allocate(like, {like.size(0), 4}, at::kFloat);
  run_over(like,
           pass::TokenGradients{describe_tokens(tokens), per_token(grad, like),
                                static_cast<pass::TokenGradient*>(results.mutable_data_ptr())});
  return results;
}

std::tuple<at::Tensor, at::Tensor> token_factors(const TokenFields& tokens,
                                                 const at::Tensor& targets,
                                                 const at::Tensor& class_counts,
                                                 const at::Tensor& stored) {
  const at::Tensor lone = float_per_token(tokens), factors = float_per_token(tokens);
  check_dtype("the exponentials", stored, at::kBFloat16);
  check_beside(lone, "the exponentials", stored, {lone.size(0), class_counts.size(0)});
  run_over(lone,
           pass::TokenFactors{describe_tokens(tokens),
                              dense_data<int64_t>("the target", targets, lone, lone.size(0)),
                              dense_data<int>("the counts", class_counts, lone, stored.size(1)),
                              {stored.mutable_data_ptr(), {0, stored.stride(0), stored.stride(1)}},
                              lone.mutable_data_ptr<float>(),
                              factors.mutable_data_ptr<float>()});
  return {lone, factors};
}

at::Tensor raise_shifts(const at::Tensor& shifts, const at::Tensor& largest, double headroom,
                        const OptionalTensor& count) {
  at::Tensor again = allocate(shifts, {}, at::kInt).zero_();
  const auto floats = [&](const at::Tensor& values) {
    return dense_data<float>("a value for each token", values, shifts, shifts.size(0));
  };
  run_over(shifts,
           pass::TokenShifts{floats(largest), const_cast<float*>(floats(shifts)), float(headroom),
                             count ? dense_data<int>("the count", *count, shifts, {}) : nullptr,
                             again.mutable_data_ptr<int>()});
  return again;
}

}  // namespace torchlass::binding
