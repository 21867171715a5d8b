// The public operators: torch's shape rules, reduced to the primitives.
#pragma once

#include "primitives.h"

namespace torchlass::binding {

using OptionalDType = std::optional<at::ScalarType>;

at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                  OptionalDType out_dtype, std::string_view config);

at::Tensor matmul(const at::Tensor& input, const at::Tensor& other, OptionalDType out_dtype,
                  std::string_view config);

at::Tensor addmm(const at::Tensor& input, const at::Tensor& mat1, const at::Tensor& mat2,
                 double beta, double alpha, OptionalDType out_dtype, std::string_view config);

void matmul_into(const at::Tensor& out, const at::Tensor& input, const at::Tensor& other,
                 OptionalDType out_dtype, std::string_view config);

void addmm_into(const at::Tensor& out, const at::Tensor& input, const at::Tensor& mat1,
                const at::Tensor& mat2, double beta, double alpha, OptionalDType out_dtype,
                std::string_view config);

// `activation` is empty, a built-in's name, or the family of a user's Epilogue, whose inputs
// follow.
at::Tensor activated_linear(const at::Tensor& input, const at::Tensor& weight,
                            const OptionalTensor& bias, const OptionalTensor& residual,
                            OptionalDType out_dtype, std::string_view config,
                            std::string_view activation, at::ArrayRef<double> scalars,
                            at::TensorList row_vectors, at::TensorList column_vectors,
                            at::TensorList tensors);

// The same as `gemm.run()[0]`, with gradients for the Epilogue's named tensors too.
at::Tensor run_learned_epilogue(const FusedGemm& gemm);

bool wants_float(const at::Tensor& input, OptionalDType out_dtype);

// A float32 residual makes the output float32, as in torch's addition.
inline bool promotes(const OptionalTensor& residual) {
  return is_given(residual) && residual->scalar_type() == at::kFloat;
}

// Likewise, a 16-bit residual is added to a float32 product in float32.
inline at::Tensor promoted_for(const at::Tensor& input, const at::Tensor& addend) {
  const bool widens = input.scalar_type() == at::kFloat && is_sixteen_bits(addend.scalar_type());
  return widens ? addend.to(at::kFloat) : addend;
}

// A matmul as the gemm primitive takes it, and the shape that torch gives its result.
struct MatmulOperands {
  at::Tensor a, b;
  c10::SymDimVector sizes;
};
MatmulOperands matmul_operands(const at::Tensor& input, const at::Tensor& other);

// A copy outside autograd. It is the one in autocast's cache, if autocast would make it.
at::Tensor weight_copy(const at::Tensor& weight, at::ScalarType dtype);
// The same of each that has another dtype, in one launch where it can. The first must be given.
std::vector<at::Tensor> weight_copies(const std::vector<OptionalTensor>& weights,
                                      at::ScalarType dtype);

namespace ops {
inline constexpr Operator<binding::linear> linear{"torchlass::linear"};
inline constexpr Operator<binding::matmul> matmul{"torchlass::matmul"};
inline constexpr Operator<binding::addmm> addmm{"torchlass::addmm"};
inline constexpr Operator<binding::activated_linear> activated_linear{
    "torchlass::activated_linear"};
}  // namespace ops

}  // namespace torchlass::binding
