// The primitive that runs any family of kernels.
#include <ranges>

#include "activations.h"
#include "allocation.h"
#include "checks.h"
#include "gemm_call.h"
#include "primitives.h"
#include "retired.h"

namespace torchlass::binding {
namespace {

// Each call takes its turn of the list, which may end early.
template <class Slots>
void take(const char* what, Slots& slots, const c10::List<OptionalTensor>& given, size_t each,
          size_t segment, size_t segments) {
  for (size_t i = 0; i < given.size(); ++i) {
    const OptionalTensor tensor = given[i];
    if (!is_given(tensor)) continue;
    TORCH_CHECK(i < each * segments, "torchlass: at most ", each * segments, " ", what,
                " fit, got ", given.size());
    if (i / each == segment) slots[i % each] = *tensor;
  }
}

// `stacked_b` is undefined unless the family has one. A segment of no depth adds nothing, and has
// no tensor map.
void add_segment_along_k(GemmCall& call, const at::Tensor& a, const at::Tensor& b,
                         const at::Tensor& stacked_b) {
  check_like_input("a further operand", a, call.a);
  for (const at::Tensor& weight : {b, stacked_b}) {
    if (!weight.defined()) continue;
    check_matrix("a further operand", weight);
    const c10::SymDimVector sizes = product_sizes(a, weight);
    TORCH_CHECK(sizes == call.sizes, "torchlass: each product must have shape ",
                c10::SymIntArrayRef(call.sizes), ", but one has ", c10::SymIntArrayRef(sizes));
  }
  if (a.is_meta() || a.size(-1) == 0) return;
  if (call.a.size(-1) == 0) {
    call.a = a, call.b = b, call.stacked_b = stacked_b;
  } else {
    const int index = call.segments++ - 1;
    call.more_a[index] = a, call.more_b[index] = b, call.more_stacked_b[index] = stacked_b;
  }
}

GemmCalls calls_along_m(const Family& family, at::TensorList operands) {
  const int count = operands.size();
  TORCH_CHECK(count >= 2 && count <= 1 + family.segments_m, "torchlass: ", family.name,
              " cannot take ", count, " operands");
  const at::Tensor& b = operands[1];
  check_matrix("b", b);
  GemmCalls calls(count - 1);
  for (int i = 0; i < count - 1; ++i) {
    const at::Tensor& a = operands[i + (i > 0)];
    calls[i] = {.family = &family, .a = a, .b = b, .sizes = product_sizes(a, b)};
  }
  return calls;
}

// One call for each segment along N, with its operands.
GemmCalls calls_along_n(const Family& family, at::TensorList operands) {
  const int count = operands.size();
  // Outputs side by side have further segments along K only if one could not hold the operands.
  const int along_k = count > 1 + family.segments_n ? family.segments_k : 1;
  const int each = family.segments_n > 1 ? count / along_k : 1 + family.stacked;
  const int weights = each - 1;
  TORCH_CHECK(weights > 0 && weights <= family.stacked * family.segments_n && count % each == 0 &&
                  count > 0 && count <= each * family.segments_k,
              "torchlass: ", family.name, " cannot take ", count, " operands");
  GemmCalls calls(weights / family.stacked);
  for (size_t i = 0; i < calls.size(); ++i) {
    const auto stacked_after = [&](int index) {
      return family.stacked > 1 ? operands[index + 1] : at::Tensor();
    };
    check_matrix("b", operands[1 + i]);
    calls[i] = {
        .family = &family, .a = operands[0], .b = operands[1 + i], .stacked_b = stacked_after(1)};
    calls[i].sizes = product_sizes(calls[i].a, calls[i].b);
    for (int first = each; first < count; first += each)
      add_segment_along_k(calls[i], operands[first + weights], operands[first + i],
                          stacked_after(first));
  }
  return calls;
}

}  // namespace

std::vector<at::Tensor> gemm_fused_kernel(std::string_view name, at::TensorList operands,
                                          const c10::List<OptionalTensor>& row_vectors,
                                          const c10::List<OptionalTensor>& column_vectors,
                                          const c10::List<OptionalTensor>& sources,
                                          std::string_view activation, at::ArrayRef<double> scalars,
                                          int64_t outputs, bool float_output, bool pad_rows,
                                          std::string_view config, int64_t skipped) {
  if (is_retired_family(name)) {
    return run_retired_family(name, operands, row_vectors, column_vectors, sources, activation,
                              scalars, outputs);
  }
  const Family& family = find_family(merged_into(name));
  TORCH_CHECK(family.scale_rows < 0 && !family.is_packed, "torchlass: ", name,
              " has an operator of its own");
  const int stores = family.outputs.size(), most = stores + family.reductions.size();
  TORCH_CHECK(outputs >= 1 && outputs <= most, "torchlass: ", name, " has 1 to ", most, " outputs");
  GemmCalls calls = (family.segments_m > 1 ? calls_along_m : calls_along_n)(family, operands);
  const at::Tensor& input = operands[0];
  float_output |= input.scalar_type() == at::kFloat;
  TORCH_CHECK(!float_output || family.has_float_output || input.scalar_type() == at::kFloat,
              "torchlass: ", name, " has no float32 output");

  std::vector<at::Tensor> results;
  for (size_t segment = 0; segment < calls.size(); ++segment) {
    GemmCall& call = calls[segment];
    call.config = {config}, call.float_output = float_output, call.activation = activation;
    take("row vectors", call.row_vectors, row_vectors, family.row_vectors.size(), segment,
         calls.size());
    take("column vectors", call.column_vectors, column_vectors, family.column_vectors.size(),
         segment, calls.size());
    take("full tensors", call.sources, sources, family.sources.size(), segment, calls.size());
    call.scalars.beta = 1;
    TORCH_CHECK(scalars.size() <= call.scalars.user.kSize, "torchlass: too many scalars");
    std::ranges::copy(scalars, call.scalars.user.items);
    if (!activation.empty()) call.scalars.activation = parse_activation(activation);

    for (int i = 0; i < outputs; ++i) {
      if (skipped >> i & 1) continue;
      if (i < stores) {
        const auto dtype = family.outputs[i].resolve(input.scalar_type(), float_output);
        results.push_back(call.outputs[i] = pad_rows
                                                ? allocate_aligned_rows(input, call.sizes, dtype)
                                                : allocate(input, call.sizes, dtype));
      } else {
        const c10::SymInt length =
            family.reductions[i - stores].of_rows ? call.rows() : call.sizes.back();
        results.push_back(call.reductions[i - stores] = allocate(input, {length}, at::kFloat));
      }
    }
  }
  execute(calls);
  return results;
}

}  // namespace torchlass::binding
