#include "gemm_call.h"

#include "checks.h"

namespace torchlass::binding {
namespace {

// All leading dimensions as rows of one matrix. This copies only if they are not evenly spaced.
TensorView<const void> folded_view(const at::Tensor& tensor, std::vector<at::Tensor>& copies) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t rows = 1, row_stride = 0;
  for (int dim = tensor.dim() - 2; dim >= 0; --dim) {
    if (sizes[dim] == 1) continue;
    if (rows == 1) row_stride = strides[dim];
    if (strides[dim] != rows * row_stride && tensor.numel() > 0) {
      return folded_view(copies.emplace_back(tensor.contiguous()), copies);
    }
    rows *= sizes[dim];
  }
  return {{tensor.const_data_ptr(), {0, row_stride, strides.back()}},
          {checked_extent(rows), checked_extent(sizes.back())}};
}

// A dimension of size one may have any stride, so give it the one that suits `major`.
gemm::Operand as_major(TensorView<const void> view, Major major) {
  view = view.transposed_if(major == Major::kMN);
  if (view.extent.col == 1) view.ref.stride.col = 1;
  if (view.extent.row == 1) view.ref.stride.row = round_up<int64_t>(view.extent.col, 128);
  return {view.transposed_if(major == Major::kMN), major};
}

gemm::Operand classify(const TensorView<const void>& view, std::optional<Major> required,
                       int element_bytes) {
  if (required) return as_major(view, *required);
  const gemm::Operand by_k = as_major(view, Major::kK), by_mn = as_major(view, Major::kMN);
  if (is_aligned(by_k, element_bytes)) return by_k;
  if (is_aligned(by_mn, element_bytes) && view.extent.row > 1) return by_mn;
  const bool k_is_nearer = view.extent.col > 1 && view.ref.stride.col <= view.ref.stride.row;
  return view.extent.row == 1 || k_is_nearer ? by_k : by_mn;
}

void set_format(gemm::Operand& operand, const at::Tensor& values, const at::Tensor& scales,
                int scale_rows) {
  operand.is_e5m2 = values.scalar_type() == at::kFloat8_e5m2;
  if (!scales.defined()) return;
  operand.scales = matrix_view(scales).ref.as<const float>(), operand.scale_rows = scale_rows;
}

}  // namespace

TensorView<const void> matrix_view(const at::Tensor& tensor) {
  const int batches = tensor.dim() == 3 ? checked_extent(tensor.size(0)) : 1;
  return {{tensor.const_data_ptr(),
           {batches > 1 ? tensor.stride(0) : 0, tensor.stride(-2), tensor.stride(-1)}},
          {checked_extent(tensor.size(-2)), checked_extent(tensor.size(-1))},
          batches};
}

bool is_aligned(const gemm::Operand& operand, int element_bytes) {
  const auto stored = operand.view.transposed_if(operand.major == Major::kMN);
  return stored.extent.row == 0 || (stored.ref.rows_aligned_to(16 / element_bytes, element_bytes) &&
                                    stored.ref.stride.row >= stored.extent.col);
}

static gemm::Arguments lower(const GemmCall& call, std::optional<Major> major_b,
                             std::vector<at::Tensor>& copies) {
  const auto view = [&](const at::Tensor& tensor) {
    return call.b.dim() == 3 || call.group_ends.defined() ? matrix_view(tensor)
                                                          : folded_view(tensor, copies);
  };
  const int bytes = call.a.element_size();
  const bool sums = call.sums.defined();
  gemm::Arguments args;
  args.a = classify(view(call.a), sums ? Major::kMN : call.family->major_a, bytes);
  args.b = classify(matrix_view(call.b), sums ? Major::kMN : major_b, bytes);
  if (call.stacked_b.defined())
    args.stacked_b = classify(matrix_view(call.stacked_b), args.b.major, bytes);
  // An operand that is not aligned gets copied, and the copy has no spare rows.
  if (call.spare_rows && is_aligned(args.a, bytes)) args.a.spare_rows = call.spare_rows;
  if (call.picks.defined()) {
    args.a.view.extent.row = checked_extent(call.picks.size(0));
    args.a.picks = call.picks.const_data_ptr<int64_t>();
  }
  if (call.half_dtype) {
    set_format(args.a, call.a, call.a_scales, 1);
    set_format(args.b, call.b, call.b_scales, call.family->scale_rows);
  }
  args.b.packing = call.packings[0], args.stacked_b.packing = call.packings[1];
  args.segments = call.segments;
  args.leading_rows = call.leading_rows, args.leading_depth = call.leading_depth;
  for (int i = 0; i < call.segments - 1; ++i) {
    args.more_a[i] = classify(view(call.more_a[i]), args.a.major, bytes);
    args.more_b[i] = classify(matrix_view(call.more_b[i]), args.b.major, bytes);
    if (call.stacked_b.defined())
      args.more_stacked_b[i] = classify(matrix_view(call.more_stacked_b[i]), args.b.major, bytes);
  }
  if (sums)
    args.sums = {call.sums.mutable_data_ptr(), call.sums.scalar_type() == at::kFloat,
                 call.sums_of_b};

  epilogue::Arguments& io = args.epilogue;
  io.extent = {args.a.view.extent.row, args.b.view.extent.row};
  io.batches = args.a.view.batches;
  if (call.group_ends.defined()) {
    args.group_ends = call.group_ends.const_data_ptr<int>(),
    args.groups = checked_extent(call.group_ends.size(0));
    if (call.b.dim() == 2) io.batches = args.groups;
  }
  io.scalars = call.scalars;
  io.float_output = call.float_output, io.padded_outputs = call.padded_outputs;
  for (int i = 0; i < call.outputs.kSize; ++i) {
    if (!call.outputs[i].defined()) continue;
    const auto ref = as_major(view(call.outputs[i]), Major::kK).view.ref;
    io.outputs[i] = {call.outputs[i].mutable_data_ptr(), ref.stride};
  }
  for (int i = 0; i < call.sources.kSize; ++i) {
    const at::Tensor& source = call.sources[i];
    if (!source.defined()) continue;
    const auto sizes = c10::asIntArrayRefUnchecked(call.sizes);
    const auto expanded = view(source.sizes() == sizes ? source : source.expand(sizes));
    io.sources[i] = as_major(expanded, Major::kK).view.ref;
  }
  for (int i = 0; i < call.row_vectors.kSize; ++i) {
    const at::Tensor& vector = call.row_vectors[i];
    if (vector.defined())
      io.row_vectors[i] = {vector.const_data_ptr(),
                           {vector.dim() > 1 ? vector.stride(0) : 0, 0, vector.stride(-1)}};
  }
  for (int i = 0; i < call.column_vectors.kSize; ++i) {
    const at::Tensor& vector = call.column_vectors[i];
    if (vector.defined())
      io.column_vectors[i] = {vector.const_data_ptr(), {0, vector.stride(0), 0}};
  }
  for (int i = 0; i < call.reductions.kSize; ++i) {
    if (call.reductions[i].defined())
      io.reductions[i] = call.reductions[i].mutable_data_ptr<float>();
  }
  return args;
}

LoweredCalls::LoweredCalls(const GemmCalls& calls) {
  // One kernel reads every B, so one that lies otherwise than the first counts as unaligned.
  for (const GemmCall& call : calls) {
    const auto major_b = segments.empty() ? call.family->major_b : segments[0].b.major;
    segments.push_back(lower(call, major_b, copies));
  }
  for (size_t i = 1; i < segments.size(); ++i) segments[i - 1].beside = &segments[i];
}

}  // namespace torchlass::binding
