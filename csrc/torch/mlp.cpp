// A whole MLP, gated or not, as one autograd node with no elementwise pass.
#include <torch/library.h>

#include "activations.h"
#include "checks.h"
#include "gemm_call.h"
#include "gradients.h"
#include "operators.h"

namespace torchlass::binding {
namespace {

// The positions of the node's tensor arguments.
enum Input { kX, kUp, kGate, kDown, kUpBias, kGateBias, kDownBias, kResidual, kTensorInputs };

// The projections into the hidden layer: gate, if there is one, and up.
struct FirstLayer {
  at::Tensor x;
  variable_list weights, biases;
  std::string_view activation;

  bool gated() const { return weights.size() == 2; }

  // The activation, and then each pre-activation if they are wanted.
  variable_list run(bool with_pre) const {
    FusedGemm gemm{.family = gated() ? kGated.name : kActivation.name,
                   .operands = {x},
                   .activation = activation,
                   .outputs = 1 + with_pre * std::ssize(weights),
                   .pad_rows = true};
    for (size_t i = 0; i < weights.size(); ++i) {
      gemm.operands.push_back(weights[i]);
      gemm.row_vectors.push_back(biases[i].defined() ? OptionalTensor(biases[i]) : std::nullopt);
    }
    return gemm.run();
  }

  variable_list differentiable_pre() const {
    variable_list pre;
    for (size_t i = 0; i < weights.size(); ++i)
      pre.push_back(ops::gemm(x, weights[i], biases[i], {}, 1, 0, false, "", true, false));
    return pre;
  }
};

FirstLayer first_layer(const variable_list& inputs, bool gated, std::string_view activation) {
  if (!gated) return {inputs[kX], {inputs[kUp]}, {inputs[kUpBias]}, activation};
  return {
      inputs[kX], {inputs[kGate], inputs[kUp]}, {inputs[kGateBias], inputs[kUpBias]}, activation};
}

// Each pre-activation's gradient, and then the activation again if it is wanted.
variable_list fused_hidden_backward(const at::Tensor& dy, const at::Tensor& down,
                                    const variable_list& pre, std::string_view activation,
                                    bool with_hidden) {
  FusedGemm gemm{.family = pre.size() == 2 ? kGatedGradient.name : kActivationGradient.name,
                 .operands = {dy, down.t()},
                 .activation = activation,
                 .outputs = std::ssize(pre) + with_hidden,
                 .pad_rows = true};
  for (const at::Tensor& tensor : pre) gemm.sources.push_back(as_matrix(tensor));
  return gemm.run();
}

// The same in differentiable steps, for double backward. `dy` is undefined in its second pass.
variable_list unfused_hidden_backward(const at::Tensor& dy, const at::Tensor& down,
                                      const variable_list& pre, std::string_view activation) {
  if (!dy.defined()) return variable_list(pre.size() + 1);
  const at::Tensor grad = ops::gemm(dy, down, {}, {}, 1, 0, false, "", true, true),
                   first = as_matrix(pre[0]);
  const at::Tensor activated = activate(activation, first);
  if (pre.size() == 1) return {activation_backward(activation, grad, first), activated};
  const at::Tensor up = as_matrix(pre[1]);
  return {activation_backward(activation, grad.mul(up), first), grad.mul(activated),
          activated.mul(up)};
}

at::Tensor project_down(const at::Tensor& hidden, const at::Tensor& down,
                        const OptionalTensor& bias, const OptionalTensor& residual) {
  return ops::gemm(hidden, down, bias, residual, 1, 1, promotes(residual), "", true, false);
}

struct Mlp : torch::autograd::Function<Mlp> {
  static constexpr bool is_traceable = true;

  // Kept pre-activations are outputs too. They then stay in the graph, as double backward needs.
  static variable_list forward(AutogradContext* ctx, const at::Tensor& x, const at::Tensor& up,
                               const OptionalTensor& gate, const at::Tensor& down,
                               const OptionalTensor& up_bias, const OptionalTensor& gate_bias,
                               const OptionalTensor& down_bias, const OptionalTensor& residual,
                               FirstLayer layer, bool recompute) {
    const bool trains_weights = up.requires_grad() || requires_grad(gate);
    const bool reaches_first_layer =
        x.requires_grad() || trains_weights || requires_grad(up_bias) || requires_grad(gate_bias);
    recompute &= reaches_first_layer || down.requires_grad();

    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    variable_list outputs = layer.run(reaches_first_layer && !recompute);
    const at::Tensor hidden = outputs[0];
    outputs[0] = project_down(hidden, down, down_bias, residual);

    const bool keeps_weights = recompute || x.requires_grad();
    variable_list saved{kept_if(recompute || trains_weights, x),
                        kept_if(keeps_weights, up),
                        kept_if(keeps_weights, gate),
                        kept_if(reaches_first_layer, down),
                        kept_if(recompute, up_bias),
                        kept_if(recompute, gate_bias)};
    saved.insert(saved.end(), outputs.begin() + 1, outputs.end());
    if (down.requires_grad() && !reaches_first_layer && !recompute) saved.push_back(hidden);
    ctx->save_for_backward(saved);
    ctx->set_materialize_grads(false);
    ctx->saved_data["options"] = c10::ivalue::Tuple::create(
        {InputTraits{x, up, gate, down, up_bias, gate_bias, down_bias, residual}.stored(),
         x.scalar_type(), std::string(layer.activation), layer.gated(), recompute,
         reaches_first_layer, is_transposed(up), is_transposed(down), sizes_of(residual)});
    return outputs;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    const c10::ArrayRef<c10::IValue> options = ctx->saved_data["options"].toTupleRef().elements();
    const InputTraits traits(options[0]);
    const at::ScalarType dtype = options[1].toScalarType();
    const FirstLayer layer = first_layer(saved, options[3].toBool(), options[2].toStringView());
    const bool recompute = options[4].toBool(), reaches_first_layer = options[5].toBool();
    const at::Tensor& grad = grads[0];
    const auto given = std::ranges::find_if(grads, &at::Tensor::defined);
    variable_list result(kTensorInputs + 2);
    if (given == grads.end()) return result;

    const UntrackedViews untracked;
    const bool differentiable = at::GradMode::is_enabled() || !grad.defined();
    const bool needs_hidden = traits.needs_grad(ctx, kDown);
    at::Tensor dy, hidden;
    if (grad.defined()) dy = as_matrix(grad).to(dtype);

    variable_list pre_grads;
    if (reaches_first_layer) {
      if (grad.defined() && needs_hidden) dy = aligned_for_sharing(dy);
      variable_list pre(saved.begin() + kDownBias, saved.end());
      if (recompute) pre = differentiable ? layer.differentiable_pre() : layer.run(true);
      if (recompute && !differentiable) pre.erase(pre.begin());
      pre_grads = differentiable ? unfused_hidden_backward(dy, saved[kDown], pre, layer.activation)
                                 : fused_hidden_backward(dy, saved[kDown], pre, layer.activation,
                                                         needs_hidden);
      if (pre_grads.size() > pre.size()) hidden = pre_grads.back();
      pre_grads.resize(pre.size());
      for (size_t i = 1; i < grads.size(); ++i) {
        if (grads[i].defined()) accumulate(pre_grads[i - 1], as_matrix(grads[i]));
      }
    } else if (needs_hidden) {
      const at::NoGradGuard constant;
      hidden = recompute ? layer.run(false)[0] : saved.back();
    }

    if (grad.defined()) {
      // A float32 gradient is passed unrounded, so that the bias's sum can use all of it.
      const auto down = LinearBackward{.grad = grad.scalar_type() == dtype ? dy : grad,
                                       .x = std::move(hidden),
                                       .dtype = dtype,
                                       .for_weight = wanted(ctx, traits, kDown),
                                       .for_bias = wanted(ctx, traits, kDownBias),
                                       .weight_is_transposed = options[7].toBool()}
                            .run();
      result[kDown] = down.weight, result[kDownBias] = down.bias;
      if (traits.needs_grad(ctx, kResidual))
        result[kResidual] = addend_gradient(grad, options[8], traits.wants_float(kResidual));
    }

    const auto for_x = wanted(ctx, traits, kX);
    const bool one_accumulation = layer.gated() && !differentiable;
    if (for_x.needed && one_accumulation) {
      result[kX] = FusedGemm{.family = kPair.name,
                             .operands = {pre_grads[0], layer.weights[0].t(), layer.weights[1].t(),
                                          pre_grads[1]},
                             .float_output = for_x.as_float}
                       .run()[0];
    }
    for (size_t i = 0; i < pre_grads.size(); ++i) {
      if (!pre_grads[i].defined()) continue;
      const bool is_gate = layer.gated() && i == 0;
      const Input weight = is_gate ? kGate : kUp, bias = is_gate ? kGateBias : kUpBias;
      const auto first =
          LinearBackward{.grad = std::move(pre_grads[i]),
                         .x = layer.x,
                         .weight = layer.weights[i],
                         .dtype = dtype,
                         .for_x = {for_x.needed && !one_accumulation, for_x.as_float},
                         .for_weight = wanted(ctx, traits, weight),
                         .for_bias = wanted(ctx, traits, bias),
                         .weight_is_transposed = options[6].toBool()}
              .run();
      result[weight] = first.weight, result[bias] = first.bias;
      if (first.x.defined()) accumulate(result[kX], first.x);
    }
    if (result[kX].defined()) result[kX] = with_rows_of(*given, result[kX]);
    return result;
  }
};

}  // namespace

at::Tensor mlp(const at::Tensor& input, const at::Tensor& up, const OptionalTensor& gate,
               const at::Tensor& down, const OptionalTensor& up_bias,
               const OptionalTensor& gate_bias, const OptionalTensor& down_bias,
               const OptionalTensor& residual, std::string_view activation, bool recompute) {
  check_operands(input, "up_weight", up, -1);
  check_matrix("up_weight", up);
  check_like_input("down_weight", down, input);
  check_matrix("down_weight", down);
  TORCH_CHECK(down.sym_size(1) == up.sym_size(0),
              "torchlass: down_weight must have as many columns as up_weight has rows, but they "
              "have shapes ",
              down.sym_sizes(), " and ", up.sym_sizes());
  if (gate) {
    check_like_input("gate_weight", *gate, input);
    TORCH_CHECK(gate->sym_sizes() == up.sym_sizes(),
                "torchlass: gate_weight and up_weight must have one shape, but have ",
                gate->sym_sizes(), " and ", up.sym_sizes());
  }
  // Checked here too, so that the first kernel does not run before the second refuses.
  if (down_bias) check_vector("down_bias", *down_bias, input, down.sym_size(0));
  if (residual) {
    c10::SymDimVector sizes(input.sym_sizes());
    sizes.back() = down.sym_size(0);
    check_same_device("the residual", *residual, input);
    if (!promotes(residual)) check_dtype("the residual", *residual, input.scalar_type());
    check_broadcasts("the residual", *residual, sizes);
  }

  const auto or_undefined = [](const OptionalTensor& tensor) {
    return tensor.value_or(at::Tensor());
  };
  const FirstLayer layer = first_layer(
      {input, up, or_undefined(gate), down, or_undefined(up_bias), or_undefined(gate_bias)},
      gate.has_value(), activation);
  if (any_requires_grad(input, up, gate, down, up_bias, gate_bias, down_bias, residual)) {
    return Mlp::apply(input, up, gate, down, up_bias, gate_bias, down_bias, residual, layer,
                      recompute)[0];
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return project_down(layer.run(false)[0], down, down_bias, residual);
}

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  library.def(
      "mlp(Tensor input, Tensor up_weight, Tensor? gate_weight, Tensor down_weight, Tensor? "
      "up_bias, Tensor? gate_bias, "
      "Tensor? down_bias, Tensor? residual, str activation, bool recompute) -> Tensor");
}

TORCH_LIBRARY_IMPL(torchlass, CompositeImplicitAutograd, library) {
  library.impl("mlp", TORCH_FN(mlp));
}

}  // namespace torchlass::binding
