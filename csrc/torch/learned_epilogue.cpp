// linear with a user's Epilogue whose named tensors are trained. Backward computes the product
// again, and that GEMM's epilogue gives every gradient: the vectors' by reductions.
#include "gemm_call.h"
#include "gradients.h"
#include "operators.h"

namespace torchlass::binding {
namespace {

struct LearnedEpilogue : torch::autograd::Function<LearnedEpilogue> {
  static constexpr bool is_traceable = true;
  // The positions of the node's tensor arguments. There is room for two of each named kind, which
  // are in the order of the gradient family's results.
  enum Input {
    kX,
    kWeight,
    kBias,
    kResidual,
    kTensors,
    kRowVectors = 6,
    kColumnVectors = 8,
    kInputs = 10
  };
  enum Option { kTraits, kFamily, kFloatOutput, kConfig, kScalars };

  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x, const at::Tensor& weight,
                            const OptionalTensor& bias, const OptionalTensor& residual,
                            const OptionalTensor& tensor0, const OptionalTensor& tensor1,
                            const OptionalTensor& row0, const OptionalTensor& row1,
                            const OptionalTensor& column0, const OptionalTensor& column1,
                            const FusedGemm* gemm) {
    variable_list saved{x, weight};
    for (const auto& tensor : {bias, {}, tensor0, tensor1, row0, row1, column0, column1})
      saved.push_back(or_undefined(tensor));
    ctx->save_for_backward(saved);
    const InputTraits traits{x,       weight, bias, residual, tensor0,
                             tensor1, row0,   row1, column0,  column1};
    // A forced config names a tile that the gradient's family may lack.
    const std::string config(gemm->config.starts_with(kInvariantPrefix) ? kInvariantPrefix : "");
    std::vector<c10::IValue> options{traits.stored(), std::string(gemm->family) + "_gradient",
                                     gemm->float_output, config};
    options.insert(options.end(), gemm->scalars.begin(), gemm->scalars.end());
    ctx->saved_data["options"] = c10::ivalue::Tuple::create(options);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return gemm->run()[0];
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    check_first_derivative_of_epilogue();
    const variable_list saved = ctx->get_saved_variables();
    const c10::ArrayRef<c10::IValue> options = ctx->saved_data["options"].toTupleRef().elements();
    const InputTraits traits(options[kTraits]);
    std::vector<double> scalars;
    for (const c10::IValue& scalar : options.slice(kScalars)) scalars.push_back(scalar.toDouble());

    const BelowAutogradIfOff untracked;
    const bool reaches_product = traits.needs_grad(ctx, kX) || traits.needs_grad(ctx, kWeight) ||
                                 traits.needs_grad(ctx, kBias);
    FusedGemm gemm{
        .family = options[kFamily].toStringView(),
        .operands = {saved[kX], saved[kWeight]},
        .row_vectors = {saved[kBias].defined() ? OptionalTensor(saved[kBias]) : std::nullopt},
        .sources = {grads[0]},
        .scalars = scalars,
        .skipped = !reaches_product,
        .float_output = options[kFloatOutput].toBool(),
        .config = options[kConfig].toStringView()};
    for (int i = kTensors; i < kInputs; ++i) {
      if (!saved[i].defined()) continue;
      (i < kRowVectors      ? gemm.sources
       : i < kColumnVectors ? gemm.row_vectors
                            : gemm.column_vectors)
          .push_back(saved[i]);
      gemm.skipped |= !traits.needs_grad(ctx, i) << gemm.outputs++;
    }
    const variable_list found = gemm.run();

    variable_list result(kInputs + 1);
    auto next = found.begin() + reaches_product;
    for (int i = kTensors; i < kInputs; ++i) {
      if (traits.needs_grad(ctx, i)) result[i] = *next++;
    }
    if (traits.needs_grad(ctx, kResidual))
      result[kResidual] = addend_gradient(grads[0], traits.wants_float(kResidual));
    if (!reaches_product) return result;
    const auto linear = LinearBackward{.grad = found[0],
                                       .x = saved[kX],
                                       .weight = saved[kWeight],
                                       .dtype = saved[kX].scalar_type(),
                                       .for_x = wanted(ctx, traits, kX),
                                       .for_weight = wanted(ctx, traits, kWeight),
                                       .for_bias = wanted(ctx, traits, kBias),
                                       .weight_is_transposed = is_transposed(saved[kWeight]),
                                       .config = gemm.config}
                            .run();
    result[kX] = linear.x, result[kWeight] = linear.weight, result[kBias] = linear.bias;
    return result;
  }
};

}  // namespace

at::Tensor run_learned_epilogue(const FusedGemm& gemm) {
  const auto at = [](const std::vector<OptionalTensor>& tensors, size_t i) {
    return i < tensors.size() ? tensors[i] : std::nullopt;
  };
  return LearnedEpilogue::apply(gemm.operands[0], gemm.operands[1], at(gemm.row_vectors, 0),
                                at(gemm.sources, 0), at(gemm.sources, 1), at(gemm.sources, 2),
                                at(gemm.row_vectors, 1), at(gemm.row_vectors, 2),
                                at(gemm.column_vectors, 0), at(gemm.column_vectors, 1), &gemm);
}

}  // namespace torchlass::binding
