// The host reference as the primitives' CPU kernel. It exists so that autograd formulas and fake
// kernels can be tested without a GPU; users' CPU tensors go to torch.
#include "gemm_call.h"
#include "torchlass/reference/gemm.h"

namespace torchlass::binding {
namespace {

template <class Element>
void run_reference(const gemm::Arguments& args) {
  using OutputOp = epilogue::LinearCombination;
  args.epilogue.float_output ? reference::gemm<OutputOp, Element, float>(args)
                             : reference::gemm<OutputOp, Element, Element>(args);
}

}  // namespace

void run_on_cpu(const GemmCall& call) {
  const LoweredCall lowered = lower(call);
  call.a.scalar_type() == at::kHalf ? run_reference<float16>(lowered.args)
                                    : run_reference<bfloat16>(lowered.args);
}

}  // namespace torchlass::binding
