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
  std::string_view activation, config;

  bool gated() const { return weights.size() == 2; }

  // The activation, and then each pre-activation if they are wanted.
  variable_list run(bool with_pre) const {
    FusedGemm gemm{.family = gated() ? "gated" : "activation",
                   .operands = {x},
                   .activation = activation,
                   .outputs = 1 + with_pre * std::ssize(weights),
                   .pad_rows = true,
                   .config = config};
    for (size_t i = 0; i < weights.size(); ++i) {
      gemm.operands.push_back(weights[i]);
      gemm.row_vectors.push_back(biases[i].defined() ? OptionalTensor(biases[i]) : std::nullopt);
    }
    return gemm.run();
  }

  variable_list differentiable_pre() const {
    variable_list pre;
    for (size_t i = 0; i < weights.size(); ++i)
      pre.push_back(PlainGemm{.a = x, .b = weights[i], .bias = biases[i], .config = config}.run());
    return pre;
  }
};

FirstLayer first_layer(const variable_list& inputs, bool gated, std::string_view activation,
                       std::string_view config) {
  if (!gated) return {inputs[kX], {inputs[kUp]}, {inputs[kUpBias]}, activation, config};
  return {inputs[kX],
          {inputs[kGate], inputs[kUp]},
          {inputs[kGateBias], inputs[kUpBias]},
          activation,
          config};
}

// Each pre-activation's gradient, and then the activation again if it is wanted.
variable_list fused_hidden_backward(const at::Tensor& dy, const at::Tensor& down,
                                    const variable_list& pre, const FirstLayer& layer,
                                    bool with_hidden) {
  FusedGemm gemm{.family = pre.size() == 2 ? "gated_gradient" : "activation_gradient",
                 .operands = {dy, down.t()},
                 .activation = layer.activation,
                 .outputs = std::ssize(pre) + with_hidden,
                 .pad_rows = true,
                 .config = layer.config};
  for (const at::Tensor& tensor : pre) gemm.sources.push_back(as_matrix(tensor));
  return gemm.run();
}

// The same in differentiable steps, for vmap and for double backward. `dy` is undefined in the
// latter's second pass.
variable_list unfused_hidden_backward(const at::Tensor& dy, const at::Tensor& down,
                                      const variable_list& pre, const FirstLayer& layer) {
  if (!dy.defined()) return variable_list(pre.size() + 1);
  const at::Tensor grad =
      PlainGemm{.a = dy, .b = down, .b_is_k_by_n = true, .config = layer.config}.run();
  const at::Tensor first = as_matrix(pre[0]), activated = activate(layer.activation, first);
  if (pre.size() == 1) return {activation_backward(layer.activation, grad, first), activated};
  const at::Tensor up = as_matrix(pre[1]);
  return {activation_backward(layer.activation, grad.mul(up), first), grad.mul(activated),
          activated.mul(up)};
}

at::Tensor project_down(const at::Tensor& hidden, const at::Tensor& down,
                        const OptionalTensor& bias, const OptionalTensor& residual,
                        std::string_view config) {
  return PlainGemm{.a = hidden,
                   .b = down,
                   .bias = bias,
                   .source = residual,
                   .float_output = promotes(residual),
                   .config = config}
      .run();
}

// What forward tells backward, in the order of its tuple.
enum Option {
  kTraits,
  kDType,
  kActivationName,
  kIsGated,
  kRecompute,
  kReachesFirstLayer,
  kUpIsTransposed,
  kDownIsTransposed,
  kConfig
};

// `grads` are those of the output, and in a double backward of the kept pre-activations too.
class MlpBackward {
 public:
  MlpBackward(AutogradContext* ctx, const variable_list& grads)
      : ctx_(ctx),
        grads_(grads),
        saved_(ctx->get_saved_variables()),
        options_(ctx->saved_data["options"].toTupleRef().elements()),
        traits_(options_[kTraits]),
        dtype_(options_[kDType].toScalarType()),
        layer_(first_layer(saved_, options_[kIsGated].toBool(),
                           options_[kActivationName].toStringView(),
                           options_[kConfig].toStringView())),
        differentiable_(at::GradMode::is_enabled() || !grads[0].defined() || is_batched(grads[0])),
        result_(kTensorInputs + 3) {}

  variable_list run() {
    const auto given = std::ranges::find_if(grads_, &at::Tensor::defined);
    if (given == grads_.end()) return result_;

    const BelowAutogradIfOff untracked;
    if (grads_[0].defined()) dy_ = as_matrix(grads_[0]).to(dtype_);
    if (options_[kReachesFirstLayer].toBool()) {
      through_activation();
    } else if (needs_grad(kDown)) {
      const at::NoGradGuard constant;
      hidden_ = options_[kRecompute].toBool() ? layer_.run(false)[0] : saved_.back();
    }
    if (grads_[0].defined()) of_second_layer();
    of_first_layer();
    if (result_[kX].defined()) result_[kX] = with_rows_of(*given, result_[kX]);
    return result_;
  }

 private:
  bool needs_grad(Input input) const { return traits_.needs_grad(ctx_, input); }

  void through_activation() {
    if (dy_.defined() && needs_grad(kDown)) dy_ = aligned_for_sharing(dy_);
    variable_list pre(saved_.begin() + kDownBias, saved_.end());
    if (options_[kRecompute].toBool()) {
      pre = differentiable_ ? layer_.differentiable_pre() : layer_.run(true);
      if (!differentiable_) pre.erase(pre.begin());
    }
    pre_grads_ = differentiable_
                     ? unfused_hidden_backward(dy_, saved_[kDown], pre, layer_)
                     : fused_hidden_backward(dy_, saved_[kDown], pre, layer_, needs_grad(kDown));
    if (pre_grads_.size() > pre.size()) hidden_ = pre_grads_.back();
    pre_grads_.resize(pre.size());
    for (size_t i = 1; i < grads_.size(); ++i) {
      if (grads_[i].defined()) accumulate(pre_grads_[i - 1], as_matrix(grads_[i]));
    }
  }

  void of_second_layer() {
    const at::Tensor& grad = grads_[0];
    // A float32 gradient is passed unrounded, so that the bias's sum can use all of it.
    const auto down = LinearBackward{.grad = grad.scalar_type() == dtype_ ? dy_ : grad,
                                     .x = std::move(hidden_),
                                     .dtype = dtype_,
                                     .for_weight = wanted(ctx_, traits_, kDown),
                                     .for_bias = wanted(ctx_, traits_, kDownBias),
                                     .weight_is_transposed = options_[kDownIsTransposed].toBool()}
                          .run();
    result_[kDown] = down.weight, result_[kDownBias] = down.bias;
    if (needs_grad(kResidual)) {
      result_[kResidual] = addend_gradient(grad, traits_.wants_float(kResidual));
    }
  }

  void of_first_layer() {
    const auto for_x = wanted(ctx_, traits_, kX);
    const bool one_accumulation = layer_.gated() && !differentiable_;
    if (for_x.needed && one_accumulation) {
      result_[kX] = FusedGemm{.family = "pair",
                              .operands = {pre_grads_[0], layer_.weights[0].t(),
                                           layer_.weights[1].t(), pre_grads_[1]},
                              .float_output = for_x.as_float,
                              .config = layer_.config}
                        .run()[0];
    }
    for (size_t i = 0; i < pre_grads_.size(); ++i) {
      if (!pre_grads_[i].defined()) continue;
      const bool is_gate = layer_.gated() && i == 0;
      const Input weight = is_gate ? kGate : kUp, bias = is_gate ? kGateBias : kUpBias;
      const auto first =
          LinearBackward{.grad = std::move(pre_grads_[i]),
                         .x = layer_.x,
                         .weight = layer_.weights[i],
                         .dtype = dtype_,
                         .for_x = {for_x.needed && !one_accumulation, for_x.as_float},
                         .for_weight = wanted(ctx_, traits_, weight),
                         .for_bias = wanted(ctx_, traits_, bias),
                         .weight_is_transposed = options_[kUpIsTransposed].toBool(),
                         .config = layer_.config}
              .run();
      result_[weight] = first.weight, result_[bias] = first.bias;
      if (first.x.defined()) accumulate(result_[kX], first.x);
    }
  }

  AutogradContext* ctx_;
  const variable_list& grads_;
  const variable_list saved_;
  const c10::ArrayRef<c10::IValue> options_;
  const InputTraits traits_;
  const at::ScalarType dtype_;
  const FirstLayer layer_;
  const bool differentiable_;
  at::Tensor dy_, hidden_;
  variable_list pre_grads_, result_;
};

struct Mlp : torch::autograd::Function<Mlp> {
  static constexpr bool is_traceable = true;

  // Kept pre-activations are outputs too. They then stay in the graph, as double backward needs.
  static variable_list forward(AutogradContext* ctx, const at::Tensor& x, const at::Tensor& up,
                               const OptionalTensor& gate, const at::Tensor& down,
                               const OptionalTensor& up_bias, const OptionalTensor& gate_bias,
                               const OptionalTensor& down_bias, const OptionalTensor& residual,
                               FirstLayer layer, bool recompute, variable_list* listed) {
    const bool trains_weights = up.requires_grad() || requires_grad(gate);
    const bool reaches_first_layer =
        x.requires_grad() || trains_weights || requires_grad(up_bias) || requires_grad(gate_bias);
    recompute &= reaches_first_layer || down.requires_grad();

    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    variable_list& outputs = *listed = layer.run(reaches_first_layer && !recompute);
    const at::Tensor hidden = outputs[0];
    outputs[0] = project_down(hidden, down, down_bias, residual, layer.config);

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
         reaches_first_layer, is_transposed(up), is_transposed(down), std::string(layer.config)});
    return outputs;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    return MlpBackward(ctx, grads).run();
  }
};

}  // namespace

at::Tensor mlp(const at::Tensor& input, const at::Tensor& up, const OptionalTensor& gate,
               const at::Tensor& down, const OptionalTensor& up_bias,
               const OptionalTensor& gate_bias, const OptionalTensor& down_bias,
               const OptionalTensor& any_residual, std::string_view activation, bool recompute,
               std::string_view config) {
  const OptionalTensor residual =
      any_residual ? OptionalTensor(promoted_for(input, *any_residual)) : any_residual;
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
  if (down_bias) {
    check_like_input("down_bias", *down_bias, input);
    check_length("down_bias", *down_bias, down.sym_size(0));
  }
  if (residual) {
    c10::SymDimVector sizes(input.sym_sizes());
    sizes.back() = down.sym_size(0);
    check_same_device("the residual", *residual, input);
    if (!promotes(residual)) check_dtype("the residual", *residual, input.scalar_type());
    check_broadcasts("the residual", *residual, sizes);
  }

  const FirstLayer layer = first_layer(
      {input, up, or_undefined(gate), down, or_undefined(up_bias), or_undefined(gate_bias)},
      gate.has_value(), activation, config);
  if (any_requires_grad(input, up, gate, down, up_bias, gate_bias, down_bias, residual)) {
    return apply_saving_outputs<Mlp>(input, up, gate, down, up_bias, gate_bias, down_bias, residual,
                                     layer, recompute);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return project_down(layer.run(false)[0], down, down_bias, residual, layer.config);
}

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  library.def(
      "mlp(Tensor input, Tensor up_weight, Tensor? gate_weight, Tensor down_weight, "
      "Tensor? up_bias, Tensor? gate_bias, Tensor? down_bias, Tensor? residual, str activation, "
      "bool recompute, str config='') -> Tensor");
}

TORCH_LIBRARY_IMPL(torchlass, CompositeImplicitAutograd, library) {
  library.impl("mlp", TORCH_FN(mlp));
}

}  // namespace torchlass::binding
