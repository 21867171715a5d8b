// The autograd nodes of residual.h. Each takes the place of two or three of torch's.
#include "residual.h"

#include <ATen/ops/native_dropout.h>

#include "gradients.h"
#include "row_nodes.h"

namespace torchlass::binding {
namespace {

// The branch as forward adds it, and what backward multiplies its gradient by.
struct Dropped {
  at::Tensor branch;
  OptionalTensor mask;
  double factor, backward_factor;

  Dropped(const at::Tensor& given, double dropout, double factor)
      : branch(given), factor(factor), backward_factor(factor / (1 - dropout)) {
    TORCH_CHECK_VALUE(dropout >= 0 && dropout < 1,
                      "torchlass: dropout's probability must be in [0, 1), got ", dropout);
    if (dropout == 0 || TORCH_GUARD_OR_FALSE(given.sym_numel().sym_eq(0))) return;
    const at::NoGradGuard outside_autograd;
    std::tie(branch, mask) = at::native_dropout(given, dropout, true);
  }
};

at::Tensor through_dropout(const at::Tensor& grad, const at::Tensor& mask, double factor) {
  return (mask.defined() ? grad.mul(mask) : grad).mul(factor);
}

struct AddResidual : torch::autograd::Function<AddResidual> {
  static constexpr bool is_traceable = true;
  static constexpr int kArguments = 5;
  enum Input { kBranch, kStream, kScale };

  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& branch,
                            const at::Tensor& stream, const OptionalTensor& scale,
                            const Dropped* dropped, at::ScalarType dtype) {
    ctx->set_materialize_grads(false);
    ctx->save_for_backward(
        {kept_if(requires_grad(scale), branch), or_undefined(scale), or_undefined(dropped->mask)});
    ctx->saved_data["types"] = GradientTypes::stored({branch, stream, scale});
    ctx->saved_data["factor"] = dropped->backward_factor;
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return ops::add_residual(dropped->branch, stream, scale, dropped->factor, dtype);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const at::Tensor& grad = grads[0];
    if (!grad.defined()) return variable_list(kArguments);
    const variable_list saved = ctx->get_saved_variables();
    const at::Tensor &branch = saved[0], &scale = saved[1], &mask = saved[2];
    const GradientTypes types(ctx);
    const OptionalDType of_branch = types.if_needed(kBranch), of_scale = types.if_needed(kScale);
    const double factor = ctx->saved_data["factor"].toDouble();

    at::Tensor dbranch, dscale;
    if (needs_composition(grad)) {
      const at::Tensor kept = through_dropout(grad.to(at::kFloat), mask, factor);
      dbranch = scale.defined() ? kept.mul(scale) : kept;
      // Autograd sums it over the rows.
      if (of_scale) dscale = kept.mul(branch);
    } else if (of_branch || of_scale) {
      const BelowAutogradIfOff untracked;
      std::tie(dbranch, dscale) =
          ops::add_residual_backward(grad, if_defined(branch), if_defined(scale), if_defined(mask),
                                     factor, of_branch, of_scale);
    }
    return types.only_needed({dbranch, grad, dscale}, kArguments);
  }
};

struct NormOptions {
  double epsilon, weight_offset;
  bool centers;
  at::ScalarType dtype, sum_dtype;

  ThreeTensors run(const Dropped& dropped, const at::Tensor& stream, const OptionalTensor& weight,
                   const OptionalTensor& bias, bool for_backward) const {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return ops::normalize_sum(dropped.branch, stream, weight, bias, dropped.factor, epsilon,
                              weight_offset, centers, dtype,
                              for_backward ? OptionalDType(sum_dtype) : std::nullopt);
  }
};

struct NormedResidual : torch::autograd::Function<NormedResidual> {
  static constexpr bool is_traceable = true;
  static constexpr int kArguments = 7;
  enum Input { kBranch, kStream, kWeight, kBias };
  enum Option { kFactor, kEpsilon, kWeightOffset, kCenters };

  // The second output is the sum. As an output it stays in the graph, which makes backward itself
  // differentiable.
  static variable_list forward(AutogradContext* ctx, const at::Tensor& branch,
                               const at::Tensor& stream, const OptionalTensor& weight,
                               const OptionalTensor& bias, const Dropped* dropped, NormOptions norm,
                               variable_list* listed) {
    const auto [output, sum, statistics] = norm.run(*dropped, stream, weight, bias, true);
    ctx->set_materialize_grads(false);
    ctx->save_for_backward({sum, statistics, or_undefined(weight), or_undefined(dropped->mask)});
    ctx->saved_data["types"] = GradientTypes::stored({branch, stream, weight, bias});
    ctx->saved_data["options"] = c10::ivalue::Tuple::create(
        {dropped->backward_factor, norm.epsilon, norm.weight_offset, norm.centers});
    return *listed = {output, sum};
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const at::Tensor &grad = grads[0], &of_sum = grads[1];
    if (!grad.defined() && !of_sum.defined()) return variable_list(kArguments);
    const variable_list saved = ctx->get_saved_variables();
    const at::Tensor &sum = saved[0], &statistics = saved[1], &weight = saved[2], &mask = saved[3];
    const GradientTypes types(ctx);
    const c10::ArrayRef<c10::IValue> options = ctx->saved_data["options"].toTupleRef().elements();
    const double factor = options[kFactor].toDouble(), offset = options[kWeightOffset].toDouble();
    const bool centers = options[kCenters].toBool();

    at::Tensor dbranch, dstream, dweight, dbias;
    if (of_sum.defined() || needs_composition(grad)) {
      if (grad.defined()) {
        dbias = grad.to(at::kFloat);
        std::tie(dstream, dweight) = composed_norm_gradients(
            dbias, sum, weight, options[kEpsilon].toDouble(), offset, centers);
      }
      if (of_sum.defined()) accumulate(dstream, of_sum);
      dbranch = through_dropout(dstream, mask, factor);
    } else {
      const BelowAutogradIfOff untracked;
      std::tie(dbranch, dstream, dweight, dbias) = ops::normalize_sum_backward(
          grad, sum, statistics, if_defined(weight), if_defined(mask), factor, offset, centers,
          types.if_needed(kBranch), types.of(kStream), types.if_needed(kWeight),
          types.if_needed(kBias));
    }
    return types.only_needed({dbranch, dstream, dweight, dbias}, kArguments);
  }
};

}  // namespace

at::Tensor residual(const at::Tensor& branch, const at::Tensor& stream, const OptionalTensor& scale,
                    double dropout, double factor, at::ScalarType dtype) {
  TORCH_CHECK_VALUE(dropout == 0 || !is_given(scale),
                    "torchlass: a residual takes dropout or a scale, but not both");
  const Dropped dropped(branch, dropout, factor);
  if (any_requires_grad(branch, stream, scale))
    return AddResidual::apply(branch, stream, scale, &dropped, dtype);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return ops::add_residual(dropped.branch, stream, scale, factor, dtype);
}

at::Tensor normed_residual(const at::Tensor& branch, const at::Tensor& stream, double dropout,
                           double factor, at::ScalarType sum_dtype, const OptionalTensor& weight,
                           const OptionalTensor& bias, double epsilon, double weight_offset,
                           bool centers, at::ScalarType dtype) {
  for (const OptionalTensor* vector : {&weight, &bias}) {
    if (is_given(*vector)) check_length("a norm's weight or bias", **vector, stream.sym_size(-1));
  }
  const Dropped dropped(branch, dropout, factor);
  const NormOptions norm{epsilon, weight_offset, centers, dtype, sum_dtype};
  if (any_requires_grad(branch, stream, weight, bias))
    return apply_saving_outputs<NormedResidual>(branch, stream, weight, bias, &dropped, norm);
  return std::get<0>(norm.run(dropped, stream, weight, bias, false));
}

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag, at::Tag::nondeterministic_seeded};
  library.def(
      "residual(Tensor branch, Tensor stream, Tensor? scale, float dropout, float factor, "
      "ScalarType dtype) -> Tensor",
      tags);
  library.def(
      "normed_residual(Tensor branch, Tensor stream, float dropout, float factor, "
      "ScalarType sum_dtype, Tensor? weight, Tensor? bias, float epsilon, float weight_offset, "
      "bool centers, ScalarType dtype) -> Tensor",
      tags);
}

TORCH_LIBRARY_IMPL(torchlass, CompositeImplicitAutograd, library) {
  library.impl("residual", TORCH_FN(residual));
  library.impl("normed_residual", TORCH_FN(normed_residual));
}

}  // namespace torchlass::binding
