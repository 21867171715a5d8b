// Autograd for the primitives.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "accumulation.h"
#include "gradients.h"

namespace torchlass::binding {
namespace {

struct Gemm : torch::autograd::Function<Gemm> {
  static constexpr bool is_traceable = true;
  // The positions of the node's tensor arguments, and of what forward tells backward.
  enum Input { kA, kB, kBias, kSource };
  enum Option {
    kTraits,
    kDType,
    kAlpha,
    kBeta,
    kConfig,
    kIsBatched,
    kBIsKByN,
    kWeightIsTransposed
  };

  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& a, const at::Tensor& b,
                            const OptionalTensor& bias, const OptionalTensor& source, double alpha,
                            double beta, bool float_output, std::string_view config,
                            bool config_required, bool b_is_k_by_n) {
    ctx->set_materialize_grads(false);
    // Each operand is needed only for the other's gradient.
    ctx->save_for_backward({kept_if(b.requires_grad(), a), kept_if(a.requires_grad(), b)});
    ctx->saved_data["options"] = c10::ivalue::Tuple::create(
        {InputTraits{a, b, bias, source}.stored(), a.scalar_type(), alpha, beta,
         std::string(config), b.dim() == 3, b_is_k_by_n, is_transposed(b) != b_is_k_by_n});
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return ops::gemm(a, b, bias, source, alpha, beta, float_output, config, config_required,
                     b_is_k_by_n);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    // As in torch, a result that nothing used leaves its weight without a gradient.
    if (!grads[0].defined()) return variable_list(10);
    const variable_list saved = ctx->get_saved_variables();
    const c10::ArrayRef<c10::IValue> options = ctx->saved_data["options"].toTupleRef().elements();
    const InputTraits traits(options[kTraits]);
    const double beta = options[kBeta].toDouble();
    const bool b_is_k_by_n = options[kBIsKByN].toBool();
    const auto as_weight = [&](const at::Tensor& b) {
      return b.defined() && b_is_k_by_n ? b.mT() : b;
    };

    const BelowAutogradIfOff untracked;
    const auto [da, db, dbias] =
        LinearBackward{.grad = grads[0],
                       .x = saved[kA],
                       .weight = as_weight(saved[kB]),
                       .dtype = options[kDType].toScalarType(),
                       .for_x = wanted(ctx, traits, kA),
                       .for_weight = wanted(ctx, traits, kB),
                       .for_bias = wanted(ctx, traits, kBias),
                       .weight_is_transposed = options[kWeightIsTransposed].toBool(),
                       .total = as_weight(total_behind<Gemm>(ctx, kB)),
                       .batched = options[kIsBatched].toBool(),
                       .alpha = options[kAlpha].toDouble(),
                       .config = options[kConfig].toStringView()}
            .run();
    variable_list result{da, as_weight(db), dbias};
    result.resize(10);
    if (traits.needs_grad(ctx, kSource)) {
      result[kSource] = addend_gradient(grads[0], traits.wants_float(kSource));
      if (beta != 1) result[kSource] = result[kSource].mul(beta);
    }
    return result;
  }
};

at::Tensor gemm_autograd(const at::Tensor& a, const at::Tensor& b, const OptionalTensor& bias,
                         const OptionalTensor& source, double alpha, double beta, bool float_output,
                         std::string_view config, bool config_required, bool b_is_k_by_n) {
  if (any_requires_grad(a, b, bias, source)) {
    return Gemm::apply(a, b, bias, source, alpha, beta, float_output, config, config_required,
                       b_is_k_by_n);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return ops::gemm(a, b, bias, source, alpha, beta, float_output, config, config_required,
                   b_is_k_by_n);
}

void gemm_into_autograd(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                        const OptionalTensor& bias, const OptionalTensor& source, double alpha,
                        double beta, std::string_view config) {
  TORCH_CHECK(!any_requires_grad(out, a, b, bias, source),
              "torchlass: functions with out=... arguments don't support automatic "
              "differentiation, but one of the arguments requires grad");
  const at::AutoDispatchBelowAutograd below_autograd;
  ops::gemm_into(out, a, b, bias, source, alpha, beta, config);
}

// Inference mode skips autograd's kernel, but not this one.
void gemm_into_bumping_version(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                               const OptionalTensor& bias, const OptionalTensor& source,
                               double alpha, double beta, std::string_view config) {
  torch::autograd::impl::bump_version(out);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  ops::gemm_into(out, a, b, bias, source, alpha, beta, config);
}

struct Align : torch::autograd::Function<Align> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext*, const at::Tensor& tensor) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return ops::align(tensor);
  }

  static variable_list backward(AutogradContext*, const variable_list& grads) { return grads; }
};

at::Tensor align_autograd(const at::Tensor& tensor) {
  if (any_requires_grad(tensor)) return Align::apply(tensor);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return ops::align(tensor);
}

}  // namespace

TORCH_LIBRARY_IMPL(torchlass, Autograd, library) {
  library.impl("gemm", TORCH_FN(gemm_autograd));
  library.impl("gemm_into", TORCH_FN(gemm_into_autograd));
  library.impl("align", TORCH_FN(align_autograd));
  // These run only inside other nodes.
  library.impl("activation_gradient", torch::autograd::autogradNotImplementedFallback());
  library.impl("gemm_with_sums", torch::autograd::autogradNotImplementedFallback());
  library.impl("gemm_fused", torch::autograd::autogradNotImplementedFallback());
  for (const char* name : {"normalize", "normalize_backward", "rotate", "rotate_backward"})
    library.impl(name, torch::autograd::autogradNotImplementedFallback());
}

TORCH_LIBRARY_IMPL(torchlass, ADInplaceOrView, library) {
  library.impl("gemm_into", TORCH_FN(gemm_into_bumping_version));
}

}  // namespace torchlass::binding
