#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <span>

#include "plan_cache.h"
#include "row_classes.h"
#include "run_in_torch.h"
#include "torchlass/core/numeric.h"

namespace torchlass::binding {
namespace {

// Freed as soon as the launch is queued: the allocator hands it out again only in stream order.
c10::DataPtr scratch(size_t bytes) {
  return c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
}

// Points the operand at an aligned copy in the same major. A broadcast batch is copied once.
c10::DataPtr replace_with_aligned_copy(gemm::Operand& operand, runtime::Stream stream) {
  const bool transposed = operand.major == Major::kMN;
  TensorView<const void> from = operand.view.transposed_if(transposed);
  if (from.ref.stride.batch == 0) from.batches = 1;
  const int64_t row_stride = aligned_stride(from.extent.col), plane = row_stride * from.extent.row;
  const Strides strides{from.batches > 1 ? plane : 0, row_stride, 1};

  c10::DataPtr copy = scratch(sizeof(uint16_t) * from.batches * plane);
  if (plane > 0) runtime::align(from, {copy.get(), strides}, stream);
  operand.view.ref = TensorRef<const void>{copy.get(), strides}.transposed_if(transposed);
  return copy;
}

c10::DataPtr replace_with_repacked_copy(gemm::Operand& operand, bool in_pieces,
                                        runtime::Stream stream) {
  TensorView<const void> from = operand.view;
  if (from.ref.stride.batch == 0) from.batches = 1;
  const int64_t row_bytes = runtime::repacked_row_bytes(from.extent.col, in_pieces);
  const int64_t row = row_bytes / (in_pieces ? sizeof(bfloat16) : sizeof(float));

  c10::DataPtr copy = scratch(row_bytes * from.extent.row * from.batches);
  runtime::repack(from, copy.get(), in_pieces, stream);
  if (in_pieces) operand.unsplit = from.ref;
  operand.view.ref = {copy.get(), {from.batches > 1 ? row * from.extent.row : 0, row, 1}};
  operand.major = Major::kK;
  return copy;
}

void plan_and_launch(const GemmCall& call, std::span<gemm::Arguments> segments,
                     runtime::Stream stream) {
  gemm::Arguments& first = segments[0];
  const Problem problem = describe(call, first);
  const auto chosen = find_plan(stream.device, problem, call.config);

  std::vector<c10::DataPtr> copies;
  const auto prepare = [&](gemm::Operand& operand, Copy copy) {
    if (copy == Copy::kNone || !operand.view.ref) return;
    if (copy != Copy::kAlign) {
      copies.push_back(replace_with_repacked_copy(operand, copy == Copy::kPieces, stream));
    } else if (!is_aligned(operand, sizeof(uint16_t))) {
      copies.push_back(replace_with_aligned_copy(operand, stream));
    }
  };
  for (gemm::Arguments& args : segments) {
    if (&args == &first || call.family->segments_m > 1) {
      prepare(args.a, chosen->copy_a);
    } else {
      args.a = first.a;
    }
    prepare(args.b, chosen->copy_b), prepare(args.stacked_b, chosen->copy_b);
    for (int i = 0; i < args.segments - 1; ++i) {
      prepare(args.more_a[i], chosen->copy_a), prepare(args.more_b[i], chosen->copy_b);
      prepare(args.more_stacked_b[i], chosen->copy_b);
    }
  }
  if (chosen->finisher) {
    for (const gemm::Arguments& args : segments) run_in_torch(call, args, *chosen->finisher);
    return;
  }
  const runtime::Launch launch{chosen->plan, runtime::DType{std::get<0>(problem)}, first,
                               call.family->reductions};
  c10::DataPtr workspace;
  if (const size_t bytes = runtime::workspace_bytes(launch)) workspace = scratch(bytes);
  runtime::run(launch, workspace.get(), stream);
}

}  // namespace

runtime::Stream current_stream(const at::Tensor& tensor) {
  const c10::DeviceIndex device = tensor.get_device();
  return {device, c10::cuda::getCurrentCUDAStream(device).stream()};
}

void run_on_cuda(const GemmCalls& calls) {
  const GemmCall& call = calls[0];
  const c10::cuda::CUDAGuard guard(call.a.device());
  const runtime::Stream stream = current_stream(call.a);
  LoweredCalls lowered(calls);
  Parts parts = by_row_classes(call, lowered.segments[0]);
  if (parts.empty()) return plan_and_launch(call, lowered.segments, stream);
  for (gemm::Arguments& part : parts) plan_and_launch(call, {&part, 1}, stream);
}

void activation_gradient_on_cuda(const at::Tensor& grad, const at::Tensor& pre,
                                 const at::Tensor& result, epilogue::Activation activation) {
  const c10::cuda::CUDAGuard guard(pre.device());
  runtime::activation_gradient(kernel_dtype(pre), grad.const_data_ptr(), pre.const_data_ptr(),
                               result.mutable_data_ptr(), pre.numel(), activation,
                               current_stream(pre));
}

void align_on_cuda(const at::Tensor& from, const at::Tensor& to) {
  const c10::cuda::CUDAGuard guard(from.device());
  runtime::align(matrix_view(from), {to.mutable_data_ptr(), matrix_view(to).ref.stride},
                 current_stream(from));
}

}  // namespace torchlass::binding
