// The host reference as the primitives' CPU kernel. It exists so that autograd formulas and fake
// kernels can be tested without a GPU; users' CPU tensors go to torch.
#include "gemm_call.h"
#include "plan_cache.h"
#include "run_in_torch.h"

namespace torchlass::binding {

void run_on_cpu(const GemmCalls& calls) {
  const std::string& family = calls[0].family->name;
  TORCH_CHECK(!family.starts_with(kCustomPrefix), "torchlass: an Epilogue runs only on a GPU");
  LoweredCalls lowered(calls);
  if (calls[0].config.text == kTorch) {
    const pass::Finisher& finisher = runtime::find_finisher(family, kernel_dtype(calls[0]));
    for (const gemm::Arguments& args : lowered.segments) run_in_torch(calls[0], args, finisher);
    return;
  }
  gemm::Arguments& args = lowered.segments[0];
  if (args.leading_rows) {
    if (*args.leading_rows == 0) return;
    args.epilogue.extent.row = args.a.view.extent.row = *args.leading_rows;
  }
  if (args.leading_depth) args.a.view.extent.col = args.b.view.extent.col = *args.leading_depth;
  runtime::run_reference(family, kernel_dtype(calls[0]), args);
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
