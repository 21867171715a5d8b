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

// A matmul as the gemm primitive takes it, and the shape that torch gives its result.
struct MatmulOperands {
  at::Tensor a, b;
  c10::SymDimVector sizes;
};
MatmulOperands matmul_operands(const at::Tensor& input, const at::Tensor& other);

namespace ops {
inline constexpr Operator<binding::linear> linear{"torchlass::linear"};
inline constexpr Operator<binding::matmul> matmul{"torchlass::matmul"};
inline constexpr Operator<binding::addmm> addmm{"torchlass::addmm"};
}  // namespace ops

}  // namespace torchlass::binding
