// Carries a gradient back through an activation, where no GEMM comes before it to do so.
#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/core/array.h"
#include "torchlass/core/numeric.h"
#include "torchlass/epilogue/activations.h"
#include "torchlass/launch/launch.h"

namespace torchlass::pass {

template <class Element>
struct ActivationGradientParams {
  static constexpr int kThreads = 128, kWidth = 16 / sizeof(Element);
  struct alignas(16) Pack : Array<Element, kWidth> {};

  const Element *gradient, *pre;
  Element* result;
  int64_t count;
  epilogue::Activation activation;
  bool aligned;
};

template <class Element>
__global__ void carry_gradient_back(
    const __grid_constant__ ActivationGradientParams<Element> params) {
  using P = ActivationGradientParams<Element>;
  using Pack = typename P::Pack;
  arch::wait_for_previous_kernel();
  arch::admit_next_kernel();
  epilogue::with_activation(params.activation, [&](auto activation) {
    const auto through = [&](Element gradient, Element pre) {
      return Numeric<Element>::round(activation(to_float(pre), to_float(gradient)).gradient);
    };
    const int64_t first = (int64_t{blockIdx.x} * P::kThreads + threadIdx.x) * P::kWidth;
    if (params.aligned && first + P::kWidth <= params.count) {
      Pack pack = *reinterpret_cast<const Pack*>(params.gradient + first);
      const Pack pre = *reinterpret_cast<const Pack*>(params.pre + first);
      TORCHLASS_UNROLL
      for (int i = 0; i < P::kWidth; ++i) pack[i] = through(pack[i], pre[i]);
      *reinterpret_cast<Pack*>(params.result + first) = pack;
    } else {
      TORCHLASS_NO_UNROLL
      for (int64_t i = first; i < smaller(first + P::kWidth, params.count); ++i)
        params.result[i] = through(params.gradient[i], params.pre[i]);
    }
  });
}

template <class Element>
void launch_activation_gradient(const Element* gradient, const Element* pre, Element* result,
                                int64_t count, epilogue::Activation activation, bool start_early,
                                cudaStream_t stream) {
  using P = ActivationGradientParams<Element>;
  const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  const bool aligned = (address(gradient) | address(pre) | address(result)) % 16 == 0;
  const int blocks = ceil_div<int64_t>(count, P::kThreads * P::kWidth);
  gemm::launch(carry_gradient_back<Element>, {gradient, pre, result, count, activation, aligned},
               {.blocks = blocks, .threads = P::kThreads, .start_early = start_early}, stream);
}

}  // namespace torchlass::pass
