#include "runtime.h"
#include "tile_counters.h"
#include "torchlass/gemm/aligner.h"
#include "torchlass/gemm/slice_reducer.h"

namespace torchlass::runtime {
namespace {

// A thread that has not used CUDA yet, such as autograd's, has no context for driver calls.
void bind_context(Stream stream) {
  check_cuda(cudaSetDevice(stream.device), "selecting the device");
}

bool has_dependent_launch(Stream stream) {
  int major = 0;
  check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, stream.device),
             "inspecting the device");
  return major >= 9;
}

Coord padded_extent(const gemm::Arguments& args) {
  return {args.epilogue.extent.row, round_up(args.epilogue.extent.col, 4)};
}

template <class Element>
void reduce_slices(const float* partials, int slices, const epilogue::Arguments& args,
                   Stream stream) {
  using OutputOp = epilogue::LinearCombination;
  const auto launch = args.float_output ? gemm::launch_slice_reducer<OutputOp, Element, float>
                                        : gemm::launch_slice_reducer<OutputOp, Element, Element>;
  launch(partials, slices, args, has_dependent_launch(stream), stream.handle);
}

}  // namespace

size_t workspace_bytes(const Plan& plan, const gemm::Arguments& args) {
  const Coord extent = padded_extent(args);
  const int slices = plan.schedule.slices;
  return slices == 1 ? 0 : sizeof(float) * slices * args.epilogue.batches * extent.row * extent.col;
}

void run(const Plan& plan, DType dtype, const gemm::Arguments& args, void* workspace,
         Stream stream) {
  bind_context(stream);
  gemm::Schedule schedule = plan.schedule;
  if (plan.dynamic_tiles) schedule.tile_counter = tile_counter(stream);
  if (schedule.slices == 1)
    return plan.kernel->launch(args, schedule, plan.resident_clusters, stream.handle);

  const Coord extent = padded_extent(args);
  gemm::Arguments sliced = args;
  sliced.epilogue = {
      .extent = extent, .batches = args.epilogue.batches * schedule.slices, .float_output = true};
  sliced.epilogue.outputs[0] = {workspace, {int64_t{extent.row} * extent.col, extent.col, 1}};
  plan.kernel->launch(sliced, schedule, plan.resident_clusters, stream.handle);

  const auto reduce = dtype == DType::kFloat16 ? reduce_slices<float16> : reduce_slices<bfloat16>;
  reduce(static_cast<const float*>(workspace), schedule.slices, args.epilogue, stream);
}

void align(const TensorView<const void>& from, const TensorRef<void>& to, Stream stream) {
  bind_context(stream);
  gemm::launch_aligner(from.as<const uint16_t>(), to.as<uint16_t>(), has_dependent_launch(stream),
                       stream.handle);
}

}  // namespace torchlass::runtime
