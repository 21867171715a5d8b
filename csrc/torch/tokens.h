// The passes of launch/tokens.h. As with logits.h, only Python's loss operators call them.
#pragma once

#include "primitives.h"

namespace torchlass::binding {

// The fields of pass::Tokens, in order. Only `weighted` and `smoothing_total` may be left out.
using TokenFields = std::tuple<at::Tensor, at::Tensor, at::Tensor, OptionalTensor, at::Tensor,
                               at::Tensor, OptionalTensor, double, double>;

at::Tensor token_losses(const TokenFields& tokens);

// The result is [tokens, 4], with the fields of pass::TokenGradient.
at::Tensor token_gradients(const TokenFields& tokens, const at::Tensor& grad);

// It writes the targets' columns of `stored`, and returns `lone` and the factors.
std::tuple<at::Tensor, at::Tensor> token_factors(const TokenFields& tokens,
                                                 const at::Tensor& targets,
                                                 const at::Tensor& class_counts,
                                                 const at::Tensor& stored);

// See pass::TokenShifts. It returns `again`, which is zero if no shift was raised.
at::Tensor raise_shifts(const at::Tensor& shifts, const at::Tensor& largest, double headroom,
                        const OptionalTensor& count);

}  // namespace torchlass::binding
