#include "context.h"
#include "elements.h"
#include "passes.h"
#include "torchlass/pass/logits.h"
#include "torchlass/pass/target_products.h"
#include "torchlass/pass/tokens.h"

namespace torchlass::runtime {
namespace {

template <class Params>
void launch_on_rows(void (*kernel)(Params), const Params& params, Stream stream) {
  bind_context(stream.device);
  gemm::launch(kernel, params,
               {.blocks = params.logits.stored.extent.row, .threads = pass::kLogitThreads},
               stream.handle);
}

}  // namespace

void logit_statistics(DType dtype, const pass::Logits& logits, float* statistics,
                      std::optional<Stream> stream) {
  with_element(dtype, [&]<class Element>(Element) {
    if (stream) return launch_on_rows(pass::sum_logits<Element>, {logits, statistics}, *stream);
    for (int row = 0; row < logits.stored.extent.row; ++row) {
      pass::LogitSums sums;
      for (int thread = 0; thread < pass::kLogitThreads; ++thread)
        sums.add(pass::LogitRow<Element>(logits, row, thread).sums());
      sums.store(statistics, row);
    }
  });
}

void logit_gradient(DType dtype, const pass::Logits& logits, const pass::LogitGradient& gradient,
                    std::optional<Stream> stream) {
  with_element(dtype, [&]<class Element>(Element) {
    if (stream)
      return launch_on_rows(pass::write_logit_gradient<Element>, {logits, gradient}, *stream);
    for (int row = 0; row < logits.stored.extent.row; ++row) {
      for (int thread = 0; thread < pass::kLogitThreads; ++thread)
        pass::LogitRow<Element>(logits, row, thread).write(gradient);
    }
  });
}

void target_products(DType dtype, const pass::TargetProducts& products,
                     std::optional<Stream> stream) {
  const int rows = products.input.extent.row;
  with_element(dtype, [&]<class Element>(Element) {
    if (stream) {
      bind_context(stream->device);
      return gemm::launch(pass::multiply_targets<Element>, products,
                          {.blocks = rows, .threads = pass::kTargetThreads}, stream->handle);
    }
    for (int row = 0; row < rows; ++row)
      products.result[row] = pass::target_product<Element>(products, row, 0, 1);
  });
}

void run_tokens(const pass::TokenPass& chosen, int tokens, std::optional<Stream> stream) {
  const auto run = [&]<class Pass>(const Pass& one) {
    if (stream) {
      return launch_pass(pass::run_tokens<Pass>, {one, tokens},
                         ceil_div(tokens, pass::kTokenThreads), pass::kTokenThreads, *stream);
    }
    for (int i = 0; i < tokens; ++i) pass::run_token(one, i, tokens);
  };
  std::visit(run, chosen);
}

}  // namespace torchlass::runtime
