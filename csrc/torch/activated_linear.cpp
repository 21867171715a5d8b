// linear with an activation or a residual, as one kernel and one autograd node.
#include <torch/library.h>

#include "accumulation.h"
#include "activations.h"
#include "checks.h"
#include "gemm_call.h"
#include "gradients.h"
#include "operators.h"

namespace torchlass::binding {
namespace {

struct ActivatedLinear : torch::autograd::Function<ActivatedLinear> {
  static constexpr bool is_traceable = true;
  // The positions of the node's tensor arguments, and of what forward tells backward.
  enum Input { kX, kWeight, kBias, kResidual };
  enum Option { kTraits, kDType, kActivationName, kConfig, kWeightIsTransposed };

  // The second output is what backward needs: the pre-activation, or a user's derivative. As an
  // output it stays in the graph, which makes backward itself differentiable.
  static variable_list forward(AutogradContext* ctx, const at::Tensor& x, const at::Tensor& weight,
                               const OptionalTensor& bias, const OptionalTensor& residual,
                               FusedGemm gemm, variable_list* listed) {
    gemm.outputs = requires_grad(x) || requires_grad(weight) || requires_grad(bias) ? 2 : 1;
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const variable_list& outputs = *listed = gemm.run();
    ctx->set_materialize_grads(false);
    ctx->save_for_backward({kept_if(weight.requires_grad(), x), kept_if(x.requires_grad(), weight),
                            kept_if(gemm.outputs > 1, outputs.back())});
    ctx->saved_data["options"] = c10::ivalue::Tuple::create(
        {InputTraits{x, weight, bias, residual}.stored(), x.scalar_type(),
         std::string(gemm.activation), std::string(gemm.config), is_transposed(weight)});
    return outputs;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    const c10::ArrayRef<c10::IValue> options = ctx->saved_data["options"].toTupleRef().elements();
    const InputTraits traits(options[kTraits]);
    const std::string_view activation = options[kActivationName].toStringView();
    const at::Tensor &grad = grads[0], &kept = saved.back();

    const BelowAutogradIfOff untracked;
    variable_list result(6);
    if (grad.defined() && traits.needs_grad(ctx, kResidual))
      result[kResidual] = addend_gradient(grad, traits.wants_float(kResidual));
    if (!kept.defined()) return result;

    at::Tensor pre_grad = grads[1];
    if (grad.defined()) {
      if (activation.empty()) check_first_derivative_of_epilogue();
      accumulate(pre_grad,
                 activation.empty() ? grad.mul(kept) : activation_backward(activation, grad, kept));
    }
    if (!pre_grad.defined()) return result;
    const auto [dx, dweight, dbias] =
        LinearBackward{.grad = pre_grad,
                       .x = saved[kX],
                       .weight = saved[kWeight],
                       .dtype = options[kDType].toScalarType(),
                       .for_x = wanted(ctx, traits, kX),
                       .for_weight = wanted(ctx, traits, kWeight),
                       .for_bias = wanted(ctx, traits, kBias),
                       .weight_is_transposed = options[kWeightIsTransposed].toBool(),
                       .total = total_behind<ActivatedLinear>(ctx, kWeight),
                       .config = options[kConfig].toStringView()}
            .run();
    return {dx, dweight, dbias, result[kResidual], {}, {}};
  }
};

}  // namespace

at::Tensor activated_linear(const at::Tensor& input, const at::Tensor& weight,
                            const OptionalTensor& bias, const OptionalTensor& residual,
                            OptionalDType out_dtype, std::string_view config,
                            std::string_view activation, at::ArrayRef<double> scalars,
                            at::TensorList row_vectors, at::TensorList column_vectors,
                            at::TensorList tensors) {
  check_operands(input, "the weight", weight, -1);
  check_matrix("the weight", weight);
  const bool custom = activation.starts_with(kCustomPrefix);
  const bool float_output = wants_float(input, out_dtype) || (!out_dtype && promotes(residual));
  const auto as_source = [&](const at::Tensor& tensor) {
    return float_output ? tensor.to(at::kFloat) : promoted_for(input, tensor);
  };
  const OptionalTensor source = residual ? OptionalTensor(as_source(*residual)) : residual;

  // A bias that differs between rows has no slot in the functor.
  if (bias && bias->dim() > 1) {
    TORCH_CHECK(!custom, "torchlass: with an Epilogue the bias must be a vector, but has shape ",
                bias->sym_sizes());
    at::Tensor result = linear(input, weight, bias, at::kFloat, config);
    if (!activation.empty()) result = activate(activation, result);
    if (residual) {
      check_broadcasts("the residual", *residual, result.sym_sizes());
      result = result.add(*residual);
    }
    return float_output ? result : result.to(input.scalar_type());
  }
  const bool one_value = bias && bias->sym_numel() == 1;
  const OptionalTensor vector =
      one_value ? OptionalTensor(bias->expand_symint({weight.sym_size(0)})) : bias;
  if (activation.empty()) {
    return PlainGemm{.a = input,
                     .b = weight,
                     .bias = vector,
                     .source = source,
                     .float_output = float_output,
                     .config = config}
        .run();
  }

  FusedGemm gemm{.family = custom ? activation : "activation",
                 .operands = {input, weight},
                 .row_vectors = {vector},
                 .column_vectors = {column_vectors.begin(), column_vectors.end()},
                 .sources = {source},
                 .activation = custom ? "" : activation,
                 .scalars = scalars,
                 .float_output = float_output,
                 .config = config};
  for (const at::Tensor& row_vector : row_vectors) gemm.row_vectors.push_back(row_vector);
  for (const at::Tensor& tensor : tensors) gemm.sources.push_back(as_source(tensor));
  for (const at::TensorList named : {row_vectors, column_vectors, tensors}) {
    if (std::ranges::any_of(named, any_requires_grad<at::Tensor>))
      return run_learned_epilogue(gemm);
  }
  if (any_requires_grad(input, weight, vector, source))
    return apply_saving_outputs<ActivatedLinear>(input, weight, vector, source, gemm);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return gemm.run()[0];
}

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  library.def(
      "activated_linear(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, "
      "ScalarType? out_dtype, str config, str activation, float[] scalars, Tensor[] row_vectors, "
      "Tensor[] column_vectors, Tensor[] tensors) -> Tensor");
}

TORCH_LIBRARY_IMPL(torchlass, CompositeImplicitAutograd, library) {
  library.impl("activated_linear", TORCH_FN(activated_linear));
}

}  // namespace torchlass::binding
