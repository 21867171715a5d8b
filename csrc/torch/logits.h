// The launches of cross-entropy. They are no operators: Python's loss operators call them, on real
// tensors of at least one token and one class. A padded matrix has aligned rows, each with room
// for a multiple of eight columns.
#pragma once

#include "checks.h"
#include "primitives.h"

namespace torchlass::binding {

template <class Element>
const Element* dense_data(const char* name, const at::Tensor& tensor, const at::Tensor& logits,
                          at::IntArrayRef sizes) {
  check_same_device(name, tensor, logits);
  TORCH_CHECK(tensor.is_contiguous() && tensor.sizes() == sizes, "torchlass: ", name,
              " must be contiguous with shape ", sizes, ", but has ", tensor.sizes());
  return tensor.const_data_ptr<Element>();
}

// Runs a family on `input @ weight.T`, and writes the first of its reductions. Past the first
// `count` rows, which is an int32 on the device, those and `padded_out` hold anything.
//
// A launch that leaves reductions out corrects an earlier one, and its count is nearly always zero.
// It never goes to torch, which would compute every row again.
void head_gemm(std::string_view family, const at::Tensor& input, const at::Tensor& weight,
               const std::vector<OptionalTensor>& row_vectors,
               const std::vector<at::Tensor>& column_vectors, const std::vector<double>& scalars,
               const OptionalTensor& padded_out, const std::vector<at::Tensor>& reductions,
               const OptionalTensor& count);

// `out = a @ b.T`, or `out +=` that, for the first `count` tokens. Those are a's rows, or lie along
// K. There both operands are transposes of padded matrices, whose later tokens may be set to zero.
void leading_gemm(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                  const at::Tensor& count, bool along_k, bool adds);

// In float32. The targets are within range.
at::Tensor target_products(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& targets);

// out = first * first_factors + second * second_factors, by rows. See pass::RowSum. The indices are
// within range, and factors that are left out are one.
void add_rows_into(const at::Tensor& out, const OptionalTensor& first,
                   const OptionalTensor& first_index, const OptionalTensor& first_factors,
                   const OptionalTensor& second, const OptionalTensor& second_index,
                   const OptionalTensor& second_factors);

// See pass::Logits. The result is [tokens, 3], with the fields of pass::LogitSums.
at::Tensor logit_statistics(const at::Tensor& logits, const at::Tensor& targets,
                            const OptionalTensor& class_weights, double scale, double cap);

// `tokens` is [tokens, 4], with the fields of pass::TokenGradient.
void logit_gradient_into(const at::Tensor& padded_out, const at::Tensor& tokens,
                         const at::Tensor& logits, const at::Tensor& targets,
                         const OptionalTensor& class_weights, double scale, double cap);

}  // namespace torchlass::binding
