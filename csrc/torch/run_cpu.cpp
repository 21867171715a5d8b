// The host reference as the primitives' CPU kernel. It exists so that autograd formulas and fake
// kernels can be tested without a GPU; users' CPU tensors go to torch.
#include "gemm_call.h"
#include "torchlass/epilogue/functors.h"
#include "torchlass/reference/gemm.h"

namespace torchlass::binding {
namespace {

template <class OutputOp>
void run_reference(const GemmCall& call) {
  const LoweredCall lowered = lower(call);
  const auto run = [&]<class Element>(Element) {
    lowered.args.epilogue.float_output ? reference::gemm<OutputOp, Element, float>(lowered.args)
                                       : reference::gemm<OutputOp, Element, Element>(lowered.args);
  };
  if (call.a.scalar_type() == at::kFloat) return run(float32{});
  call.a.scalar_type() == at::kHalf ? run(float16{}) : run(bfloat16{});
}

}  // namespace

void run_on_cpu(const GemmCall& call) {
  const std::string_view family = call.family.name;
  if (family == kActivation.name) return run_reference<epilogue::BiasActivation>(call);
  if (family == kActivationGradient.name) return run_reference<epilogue::ActivationGradient>(call);
  if (family == kGated.name) return run_reference<epilogue::Gated>(call);
  if (family == kGatedGradient.name) return run_reference<epilogue::GatedGradient>(call);
  TORCH_CHECK(!family.starts_with(kCustomPrefix), "torchlass: an Epilogue runs only on a GPU");
  run_reference<epilogue::LinearCombination>(call);
}

void activation_gradient_on_cpu(const at::Tensor& grad, const at::Tensor& pre,
                                const at::Tensor& result, epilogue::Activation activation) {
  const at::Tensor wide = grad.to(at::kFloat, false, true), wide_pre = pre.to(at::kFloat);
  float* values = wide.mutable_data_ptr<float>();
  epilogue::with_activation(activation, [&](auto function) {
    for (int64_t i = 0; i < wide.numel(); ++i)
      values[i] = function(wide_pre.const_data_ptr<float>()[i], values[i]).gradient;
  });
  result.copy_(wide);
}

}  // namespace torchlass::binding
