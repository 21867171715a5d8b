#include "passes.h"
#include "torchlass/gemm/chosen_experts.h"
#include "torchlass/reference/rows.h"

namespace torchlass::runtime {
namespace {

void run_on_host(const gemm::ChosenExperts& args) {
  using reference::Row, reference::read_row;
  for (int token = 0; token < args.tokens; ++token) {
    const Row x = read_row(args.input, args.features, token);
    Row total(args.features);
    for (int nth = 0; nth < args.top_k; ++nth) {
      const int choice = token * args.top_k + nth, expert = args.expert_of(choice);
      if (expert < 0) continue;
      const auto product = [&](const Row& row, const pass::Rows& weight, int col) {
        return Row(row * read_row(weight, row.size(), expert, col)).sum();
      };
      for (int col = 0; col < args.width; ++col) {
        args.write_hidden(choice, col, product(x, args.first_weight, col),
                          product(x, args.first_weight, args.width + col));
      }
      const Row hidden = read_row(args.hidden, args.width, choice);
      for (int col = 0; col < args.features; ++col)
        total[col] += args.routing_weight(token, nth) * product(hidden, args.last_weight, col);
    }
    for (int col = 0; col < args.features; ++col) args.write_output(token, col, total[col]);
  }
}

template <class Weights>
void launch_units(const gemm::ChosenExperts& args, Stream stream) {
  const typename Weights::Params params(args);
  launch_pass(gemm::few_rows<Weights>, params, params.units, Weights::kThreads, stream);
}

template <class Element>
void run_on_device(const gemm::ChosenExperts& args, Stream stream) {
  launch_units<gemm::HiddenWeights<Element>>(args, stream);
  launch_units<gemm::OutputWeights<Element>>(args, stream);
}

}  // namespace

void run_chosen_experts(const gemm::ChosenExperts& args, std::optional<Stream> stream) {
  require(int64_t{args.tokens} * larger<int64_t>(int64_t{args.top_k} * args.width, args.features) <
              1 << 30,
          "too many choices to run one by one");
  if (!stream) return run_on_host(args);
  const bool is_bfloat16 = args.input.type == pass::Type::kBFloat16;
  (is_bfloat16 ? run_on_device<bfloat16> : run_on_device<float16>)(args, *stream);
}

}  // namespace torchlass::runtime
