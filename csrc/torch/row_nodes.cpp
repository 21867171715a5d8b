#include "row_nodes.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "gradients.h"

namespace torchlass::binding {
namespace {

// What a norm's node and a rotation's tell their backward.
struct RowOptions {
  double epsilon, weight_offset;
  // Whether a norm takes the mean away, or a rotation's pairs are neighbours.
  bool kind;

  void store(AutogradContext* ctx) const {
    ctx->saved_data["options"] = c10::ivalue::Tuple::create({epsilon, weight_offset, kind});
  }
  static RowOptions of(AutogradContext* ctx) {
    const c10::ArrayRef<c10::IValue> stored = ctx->saved_data["options"].toTupleRef().elements();
    return {stored[0].toDouble(), stored[1].toDouble(), stored[2].toBool()};
  }
};

struct NormNode : torch::autograd::Function<NormNode> {
  static constexpr bool is_traceable = true;
  static constexpr int kArguments = 7;
  enum Input { kInput, kWeight, kBias, kResidual };

  static variable_list forward(AutogradContext* ctx, const at::Tensor& input,
                               const OptionalTensor& weight, const OptionalTensor& bias,
                               const OptionalTensor& residual, RowOptions options,
                               at::ScalarType dtype, bool forks) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [epsilon, offset, centers] = options;
    const auto [result, statistics] =
        ops::normalize(input, weight, bias, residual, epsilon, offset, centers, dtype, true);
    ctx->set_materialize_grads(false);
    ctx->save_for_backward({input, or_undefined(weight), or_undefined(bias), statistics});
    ctx->saved_data["types"] = GradientTypes::stored({input, weight, bias, residual});
    options.store(ctx);
    return forks ? variable_list{result, input} : variable_list{result};
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const at::Tensor &grad = grads[0], addend = grads.size() > 1 ? grads[1] : at::Tensor();
    const variable_list saved = ctx->get_saved_variables();
    const GradientTypes types(ctx);
    if (!grad.defined()) return types.only_needed({addend}, kArguments);
    const auto [epsilon, offset, centers] = RowOptions::of(ctx);

    at::Tensor dx, dweight, dbias;
    if (std::ranges::any_of(grads, needs_composition)) {
      dbias = grad.to(at::kFloat);
      std::tie(dx, dweight) =
          composed_norm_gradients(dbias, saved[kInput], saved[kWeight], epsilon, offset, centers);
      if (addend.defined()) dx = dx.add(addend);
    } else {
      const BelowAutogradIfOff untracked;
      std::tie(dx, dweight, dbias, std::ignore) = ops::normalize_backward(
          grad, saved[kInput], saved.back(), if_defined(saved[kWeight]), if_defined(saved[kBias]),
          if_defined(addend), offset, centers, types.if_needed(kInput), types.if_needed(kWeight),
          types.if_needed(kBias), {});
    }
    return types.only_needed({dx, dweight, dbias, grad}, kArguments);
  }
};

// A rotation's gradient, in differentiable steps that a vmap has rules for.
at::Tensor composed_rotation_gradient(const at::Tensor& grad, const at::Tensor& cos,
                                      const at::Tensor& sin, bool interleaved) {
  const c10::SymInt rotated = cos.sym_size(-1);
  const at::Tensor dy = grad.to(at::kFloat), part = dy.slice_symint(-1, 0, rotated);
  const int axis = interleaved ? -1 : -2;
  c10::SymDimVector in_pairs(part.sym_sizes());
  in_pairs.back() = rotated / 2;
  in_pairs.insert(in_pairs.end() + axis + 1, 2);
  const at::Tensor pairs = part.mul(sin.unsqueeze(1)).reshape_symint(in_pairs);
  const at::Tensor turned = at::stack({pairs.select(axis, 1), pairs.select(axis, 0).neg()}, axis);
  return at::cat({part.mul(cos.unsqueeze(1)).add(turned.reshape_symint(part.sym_sizes())),
                  dy.slice_symint(-1, rotated)},
                 -1);
}

struct RotationNode : torch::autograd::Function<RotationNode> {
  static constexpr bool is_traceable = true;
  static constexpr int kArguments = 8;
  // The queries' side is 0 and the keys' 1, after either of these.
  enum Input { kHeads = 0, kWeights = 2, kCos = 4, kSin };

  static variable_list forward(AutogradContext* ctx, const at::Tensor& query, const at::Tensor& key,
                               const OptionalTensor& query_weight, const OptionalTensor& key_weight,
                               const at::Tensor& cos, const at::Tensor& sin, RowOptions options,
                               at::ScalarType dtype) {
    ctx->set_materialize_grads(false);
    // A rotation alone is linear, so its backward needs no input.
    ctx->save_for_backward({kept_if(is_given(query_weight), query),
                            kept_if(is_given(key_weight), key), or_undefined(query_weight),
                            or_undefined(key_weight), cos, sin});
    ctx->saved_data["types"] = GradientTypes::stored({query, key, query_weight, key_weight});
    options.store(ctx);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [epsilon, offset, interleaved] = options;
    const auto [new_query, new_key] = ops::rotate(query, key, cos, sin, query_weight, key_weight,
                                                  epsilon, offset, interleaved, dtype);
    return {new_query, new_key};
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    if (std::ranges::none_of(grads, &at::Tensor::defined)) return variable_list(kArguments);
    const variable_list saved = ctx->get_saved_variables();
    const GradientTypes types(ctx);
    const bool is_composed = std::ranges::any_of(grads, needs_composition);
    variable_list found = is_composed ? composed(grads, saved, RowOptions::of(ctx))
                                      : in_one_pass(grads, saved, RowOptions::of(ctx), types);
    // Heads that the loss does not depend on get no gradient, as in torch.
    for (const int side : {0, 1}) {
      if (!grads[side].defined()) found[kHeads + side].reset(), found[kWeights + side].reset();
    }
    return types.only_needed(found, kArguments);
  }

  static variable_list composed(const variable_list& grads, const variable_list& saved,
                                RowOptions options) {
    variable_list found(kCos);
    for (const int side : {0, 1}) {
      if (!grads[side].defined()) continue;
      at::Tensor& dx = found[kHeads + side];
      dx = composed_rotation_gradient(grads[side], saved[kCos], saved[kSin], options.kind);
      if (!saved[kWeights + side].defined()) continue;
      std::tie(dx, found[kWeights + side]) =
          composed_norm_gradients(dx, saved[kHeads + side], saved[kWeights + side], options.epsilon,
                                  options.weight_offset, false);
    }
    return found;
  }

  static variable_list in_one_pass(variable_list grads, variable_list saved, RowOptions options,
                                   const GradientTypes& types) {
    const BelowAutogradIfOff untracked;
    OptionalDType of_weights;
    for (const int side : {0, 1}) {
      if (!grads[side].defined()) {
        // The kernel takes a head of each side at least.
        grads[side] = grads[1 - side].slice(1, 0, 1);
        saved[kHeads + side].reset(), saved[kWeights + side].reset();
      } else if (const OptionalDType own = types.if_needed(kWeights + side)) {
        of_weights = !of_weights || of_weights == own ? *own : at::kFloat;
      }
    }
    const auto [dquery, dkey, dquery_weight, dkey_weight] = ops::rotate_backward(
        grads[0], grads[1], if_defined(saved[kHeads]), if_defined(saved[kHeads + 1]), saved[kCos],
        saved[kSin], if_defined(saved[kWeights]), if_defined(saved[kWeights + 1]), options.epsilon,
        options.weight_offset, options.kind, types.of(kHeads), of_weights);
    return {dquery, dkey, dquery_weight, dkey_weight};
  }
};

}  // namespace

std::vector<at::Tensor> recorded_norm(const at::Tensor& input, const OptionalTensor& residual,
                                      const OptionalTensor& weight, const OptionalTensor& bias,
                                      double epsilon, double weight_offset, bool centers,
                                      at::ScalarType dtype, bool forks) {
  if (any_requires_grad(input, weight, bias, residual)) {
    return NormNode::apply(input, weight, bias, residual,
                           RowOptions{epsilon, weight_offset, centers}, dtype,
                           forks && input.requires_grad());
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return {std::get<0>(ops::normalize(input, weight, bias, residual, epsilon, weight_offset, centers,
                                     dtype, false))};
}

TwoTensors recorded_rotation(const at::Tensor& query, const at::Tensor& key, const at::Tensor& cos,
                             const at::Tensor& sin, const OptionalTensor& query_weight,
                             const OptionalTensor& key_weight, double epsilon, double weight_offset,
                             bool interleaved, at::ScalarType dtype) {
  if (any_requires_grad(query, key, query_weight, key_weight, cos, sin)) {
    const variable_list found =
        RotationNode::apply(query, key, query_weight, key_weight, cos, sin,
                            RowOptions{epsilon, weight_offset, interleaved}, dtype);
    return {found[0], found[1]};
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return ops::rotate(query, key, cos, sin, query_weight, key_weight, epsilon, weight_offset,
                     interleaved, dtype);
}

TwoTensors composed_norm_gradients(const at::Tensor& dy, const at::Tensor& input,
                                   const at::Tensor& weight, double epsilon, double weight_offset,
                                   bool centers) {
  const auto mean = [](const at::Tensor& rows) { return rows.mean(-1, true); };
  const auto centred = [&](const at::Tensor& rows) {
    return centers ? rows.sub(mean(rows)) : rows;
  };
  const at::Tensor x = centred(input.to(at::kFloat)), scale = mean(x.square()).add(epsilon).rsqrt();
  const at::Tensor normal = x.mul(scale);
  const at::Tensor weighted =
      weight.defined() ? dy.mul(weight.to(at::kFloat).add(weight_offset)) : dy;
  return {centred(weighted).sub(normal.mul(mean(weighted.mul(normal)))).mul(scale), dy.mul(normal)};
}

}  // namespace torchlass::binding
