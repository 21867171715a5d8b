// The few operators that launch kernels. Everything else, backward included, is written over them.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string_view>

namespace torchlass::binding {

using OptionalTensor = std::optional<at::Tensor>;

// Calls the operator `name`, which has the signature of `kKernel`, through the dispatcher.
template <auto kKernel>
struct Operator;

template <class Result, class... Args, Result (*kKernel)(Args...)>
struct Operator<kKernel> {
  const char* name;

  Result operator()(Args... args) const {
    static const auto handle =
        c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Result(Args...)>();
    return handle.call(args...);
  }
};

// alpha * a @ b.mT + bias + beta * source. See GemmCall for the shapes.
at::Tensor gemm_kernel(const at::Tensor& a, const at::Tensor& b, const OptionalTensor& bias,
                       const OptionalTensor& source, double alpha, double beta, bool float_output,
                       std::string_view config, bool config_required);

// The same into `out`, which may have any strides and may overlap the inputs. Not differentiable.
void gemm_into_kernel(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                      const OptionalTensor& bias, const OptionalTensor& source, double alpha,
                      double beta, std::string_view config);

// A copy of a matrix, or of a batch of them, whose rows are padded to start on 16 bytes.
at::Tensor align_kernel(const at::Tensor& tensor);

namespace ops {
inline constexpr Operator<gemm_kernel> gemm{"torchlass::gemm"};
inline constexpr Operator<gemm_into_kernel> gemm_into{"torchlass::gemm_into"};
inline constexpr Operator<align_kernel> align{"torchlass::align"};
}  // namespace ops

// The shape of a @ b.mT.
c10::SymDimVector product_sizes(const at::Tensor& a, const at::Tensor& b);

}  // namespace torchlass::binding
