#include "grouped.h"

#include <c10/core/DeviceGuard.h>

#include "activations.h"
#include "gemm_call.h"
#include "row_pass.h"
#include "torchlass/epilogue/group_window.h"

namespace torchlass::binding {
namespace {

// The host reference knows no groups, so each is a call of its own.
void run_groups_on_cpu(GemmCall whole) {
  const bool of_rows = whole.b.dim() == 3;
  if (whole.picks.defined()) whole.a = whole.a.index_select(0, std::exchange(whole.picks, {}));
  const int64_t size = whole.a.size(of_rows ? 0 : 1);
  const int* const ends = whole.group_ends.const_data_ptr<int>();
  for (int64_t group = 0, start = 0; group < whole.group_ends.size(0); ++group) {
    const int64_t end = std::clamp<int64_t>(ends[group], start, size);
    GemmCall call = whole;
    call.group_ends.reset();
    const auto narrow = [&](at::Tensor& tensor) {
      if (tensor.defined()) tensor = tensor.slice(of_rows ? 0 : 1, start, end);
    };
    const auto select = [&](at::Tensor& tensor) {
      if (tensor.defined()) tensor = tensor.select(0, group);
    };
    for (at::Tensor& vector : call.row_vectors.items) select(vector);
    if (of_rows) {
      narrow(call.a), select(call.b), select(call.stacked_b);
      for (int i = 0; i < call.segments - 1; ++i)
        narrow(call.more_a[i]), select(call.more_b[i]), select(call.more_stacked_b[i]);
      narrow(call.a_scales), select(call.b_scales);
      call.packings[0] = call.packings[0].of_batch(group);
      for (auto* tensors : {&call.outputs, &call.sources})
        std::ranges::for_each(tensors->items, narrow);
      std::ranges::for_each(call.column_vectors.items, narrow);
      std::ranges::for_each(call.reductions.items, narrow);
    } else {
      narrow(call.a), narrow(call.b), select(call.outputs[0]), select(call.sources[0]);
    }
    call.sizes = {call.a.size(0), call.b.size(0)};
    if (call.a.size(0) > 0) run_on_cpu({call});
    start = of_rows ? end : std::clamp<int64_t>(ends[group], 0, size);
  }
}

// The aligned copy that a launch makes of other operands would not know the matrix's size.
at::Tensor with_aligned_rows(const at::Tensor& matrix) {
  const bool is_kept = is_aligned({matrix_view(matrix)}, matrix.element_size());
  return is_kept ? matrix : matrix.clone(at::MemoryFormat::Contiguous);
}

pass::Rows as_it_lies(const at::Tensor& matrix) {
  return {const_cast<void*>(matrix.const_data_ptr()),
          type_of(matrix),
          {matrix.stride(0), matrix.stride(1)}};
}

}  // namespace

void execute_with_groups(GemmCalls& calls, const OptionalTensor& ends) {
  if (!is_given(ends)) return execute(calls);
  GemmCall& call = calls[0];
  check_matrix("a", call.a), check_same_device("ends", *ends, call.a);
  check_length("ends", *ends, call.b.sym_size(0));
  if (call.a.is_meta() || call.outputs[0].numel() == 0) return;
  call.group_ends = ends->contiguous();
  call.a.is_cuda() ? run_on_cuda(calls) : run_groups_on_cpu(call);
}

int64_t window_rows() { return epilogue::GroupWindow<false>::kRows; }

std::vector<at::Tensor> grouped_gemm(
    std::string_view family, const std::vector<at::Tensor>& operands, const at::Tensor& ends,
    const OptionalTensor& picks, const std::vector<OptionalTensor>& outputs,
    const std::vector<OptionalTensor>& row_vectors, const std::vector<at::Tensor>& column_vectors,
    const std::vector<at::Tensor>& sources, std::string_view activation, std::string_view config) {
  GemmCalls calls(1);
  GemmCall& call = calls[0];
  call.family = &find_family(family);
  const int each = 1 + call.family->stacked;
  call.segments = operands.size() / each;
  TORCH_CHECK(
      call.segments > 0 && call.segments <= gemm::kMaxSegments && operands.size() % each == 0,
      "torchlass: ", family, " cannot take ", operands.size(), " operands");
  const at::Tensor& a = operands[0];
  call.a = a, call.b = operands[1], call.group_ends = ends.contiguous();
  if (each > 2) call.stacked_b = operands[2];
  for (int i = 0; i < call.segments - 1; ++i) {
    const at::Tensor* const segment = &operands[(i + 1) * each];
    call.more_a[i] = segment[0], call.more_b[i] = segment[1];
    if (each > 2) call.more_stacked_b[i] = segment[2];
  }
  call.sizes = {a.size(0), call.b.size(-2)};
  if (picks) {
    call.a = with_aligned_rows(a), call.picks = *picks, call.sizes[0] = picks->size(0);
  } else if (call.b.dim() == 3) {
    call.sizes[0] = outputs[0]->size(0);
    call.a = a.narrow(0, 0, outputs[0]->size(0));
    call.spare_rows = checked_extent(a.size(0) - call.a.size(0));
  } else {
    call.sizes.insert(call.sizes.begin(), ends.size(0));
    call.scalars.beta = 1;
  }
  call.config = {config}, call.activation = activation;
  // A finisher does not know a row's group, and so has no bias for it.
  call.config.may_go_to_torch = std::ranges::none_of(row_vectors, is_given);
  if (!activation.empty()) call.scalars.activation = parse_activation(activation);
  std::ranges::transform(outputs, call.outputs.items, or_undefined);
  std::ranges::transform(row_vectors, call.row_vectors.items, or_undefined);
  std::ranges::copy(column_vectors, call.column_vectors.items);
  std::ranges::copy(sources, call.sources.items);
  for (const at::Tensor& source : sources) {
    TORCH_CHECK(call.b.dim() == 2 || source.storage_offset() >= window_rows() * source.stride(0),
                "torchlass: a source needs room before its first row");
  }

  std::vector<at::Tensor> reductions;
  for (size_t i = 0; i < call.family->reductions.size(); ++i)
    reductions.push_back(call.reductions[i] = allocate(a, {call.sizes[0]}, at::kFloat));
  if (a.is_cuda()) {
    run_on_cuda(calls);
  } else {
    config == kTorch ? run_on_cpu(calls) : run_groups_on_cpu(call);
  }
  return reductions;
}

void zero_rows_past(const at::Tensor& matrix, const at::Tensor& ends) {
  const c10::DeviceGuard guard(matrix.device());
  const at::Tensor dense = ends.contiguous();
  runtime::zero_tail({checked_extent(matrix.size(0)), checked_extent(ends.size(0)),
                      matrix.size(1) * matrix.element_size() / 2, dense.const_data_ptr<int>(),
                      static_cast<uint16_t*>(matrix.mutable_data_ptr())},
                     stream_if_on_cuda(matrix));
}

std::vector<at::Tensor> sort_choices(const at::Tensor& choices, int64_t experts) {
  const c10::DeviceGuard guard(choices.device());
  TORCH_CHECK(choices.numel() < 1 << 30, "torchlass: tokens times top_k must be under 2**30, got ",
              choices.numel());
  const at::Tensor dense = choices.to(at::kLong).contiguous();
  const at::Tensor ends = allocate(dense, {experts}, at::kInt),
                   slots = allocate(dense, dense.sym_sizes(), at::kInt),
                   order = allocate(dense, {dense.numel()}, at::kLong),
                   sources = allocate(dense, {dense.numel()}, at::kLong);
  runtime::sort_choices(
      {int(dense.size(0)), int(dense.size(1)), checked_extent(experts),
       dense.const_data_ptr<int64_t>(), ends.mutable_data_ptr<int>(), slots.mutable_data_ptr<int>(),
       order.mutable_data_ptr<int64_t>(), sources.mutable_data_ptr<int64_t>()},
      stream_if_on_cuda(dense));
  return {ends, slots, order, sources};
}

at::Tensor combine_slots(const at::Tensor& rows, const OptionalTensor& slots,
                         const OptionalTensor& weights, const std::vector<at::Tensor>& addends) {
  RowPass lowering(rows);
  TORCH_CHECK(rows.is_contiguous() && (!slots || slots->is_contiguous()) && rows.size(1) % 8 == 0,
              "torchlass: slots and their rows must be contiguous, and a row a multiple of 8");
  const int64_t tokens = (slots ? *slots : rows).size(0), width = rows.size(1);
  const at::Tensor output =
      addends.empty() ? allocate(rows, {tokens, width}, rows.scalar_type())
                      : allocate(rows, addends.back().sym_sizes(), addends.back().scalar_type());
  const auto by_token = [&](const at::Tensor& tensor) {
    return lowering.strided(tensor.view({tokens, width}));
  };
  pass::Combination sum{int(tokens),           slots ? int(slots->size(1)) : 1,
                        checked_extent(width), slots ? slots->const_data_ptr<int>() : nullptr,
                        as_it_lies(rows),      weights ? as_it_lies(*weights) : pass::Rows{},
                        by_token(output)};
  TORCH_CHECK(addends.size() <= sum.addends.kSize, "torchlass: too many addends");
  std::vector<at::Tensor> dense;
  for (size_t i = 0; i < addends.size(); ++i)
    sum.addends[i] = by_token(dense.emplace_back(addends[i].contiguous()));
  runtime::combine_slots(sum, stream_if_on_cuda(rows));
  return output;
}

std::vector<at::Tensor> gate_rows(const at::Tensor& pre, const at::Tensor& hidden,
                                  const OptionalTensor& weights, std::string_view activation,
                                  double limit, double offset, bool interleaved) {
  const c10::DeviceGuard guard(pre.device());
  TORCH_CHECK(is_dense_and_aligned(pre) && is_dense_and_aligned(hidden),
              "torchlass: a gate's rows must be contiguous and aligned");
  pass::Gating gating{checked_extent(pre.size(0)),
                      checked_extent(pre.size(1)) / 2,
                      parse_activation(activation),
                      float(limit),
                      float(offset),
                      interleaved,
                      as_it_lies(pre),
                      as_it_lies(hidden)};
  std::vector<at::Tensor> gradients;
  if (weights) {
    gradients = {allocate(pre, pre.sym_sizes(), pre.scalar_type()),
                 allocate(pre, {pre.size(0)}, at::kFloat)};
    gating.weights = weights->const_data_ptr<float>();
    gating.pre_gradient = as_it_lies(gradients[0]);
    gating.weight_gradients = gradients[1].mutable_data_ptr<float>();
  }
  runtime::gate_rows(gating, stream_if_on_cuda(pre));
  return gradients;
}

at::Tensor spread_tokens(const at::Tensor& matrix, const at::Tensor& slots) {
  RowPass lowering(matrix);
  const at::Tensor rows = allocate(matrix, {slots.numel(), matrix.size(1)}, matrix.scalar_type());
  runtime::spread_tokens({int(slots.size(0)),
                          int(slots.size(1)),
                          checked_extent(matrix.size(1)),
                          slots.const_data_ptr<int>(),
                          as_it_lies(rows),
                          {},
                          lowering.strided(matrix)},
                         stream_if_on_cuda(rows));
  return rows;
}

at::Tensor chosen_experts(const at::Tensor& input, const at::Tensor& routing_weights,
                          const at::Tensor& first_weight, const at::Tensor& last_weight,
                          const OptionalTensor& first_bias, const OptionalTensor& last_bias,
                          const at::Tensor& choices, std::string_view activation) {
  RowPass lowering(input);
  const at::Tensor dense = choices.to(at::kLong).contiguous();
  const at::Tensor hidden =
      allocate(input, {dense.numel(), last_weight.size(2)}, input.scalar_type());
  const at::Tensor output = allocate(input, input.sym_sizes(), input.scalar_type());
  runtime::run_chosen_experts(
      {checked_extent(dense.size(0)), checked_extent(dense.size(1)),
       checked_extent(last_weight.size(0)), checked_extent(last_weight.size(1)),
       checked_extent(last_weight.size(2)), dense.const_data_ptr<int64_t>(),
       lowering.strided(input), as_it_lies(routing_weights), lowering.strided(first_weight),
       lowering.strided(last_weight), lowering.strided(first_bias), lowering.strided(last_bias),
       as_it_lies(hidden), as_it_lies(output), parse_activation(activation)},
      stream_if_on_cuda(input));
  return output;
}

}  // namespace torchlass::binding
