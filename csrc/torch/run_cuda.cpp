#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include "plan_cache.h"

namespace torchlass::binding {
namespace {

runtime::Stream current_stream(const at::Tensor& tensor) {
  const c10::DeviceIndex device = tensor.get_device();
  return {device, c10::cuda::getCurrentCUDAStream(device).stream()};
}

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

}  // namespace

void run_on_cuda(const GemmCall& call) {
  const c10::cuda::CUDAGuard guard(call.a.device());
  const runtime::Stream stream = current_stream(call.a);
  LoweredCall lowered = lower(call);
  gemm::Arguments& args = lowered.args;
  const auto chosen = find_plan(stream.device, describe(call, args), call.config);

  std::vector<c10::DataPtr> copies;
  for (gemm::Operand* operand : {&args.a, &args.b, &args.second_a, &args.second_b}) {
    if (chosen->needs_aligned_operands && !is_aligned(*operand))
      copies.push_back(replace_with_aligned_copy(*operand, stream));
  }
  c10::DataPtr workspace;
  if (const size_t bytes = runtime::workspace_bytes(chosen->plan, args)) workspace = scratch(bytes);
  const auto dtype =
      call.a.scalar_type() == at::kHalf ? runtime::DType::kFloat16 : runtime::DType::kBFloat16;
  runtime::run(chosen->plan, dtype, args, workspace.get(), stream);
}

void align_on_cuda(const at::Tensor& from, const at::Tensor& to) {
  const c10::cuda::CUDAGuard guard(from.device());
  runtime::align(matrix_view(from), {to.mutable_data_ptr(), matrix_view(to).ref.stride},
                 current_stream(from));
}

}  // namespace torchlass::binding
