#include "context.h"
#include "runtime.h"
#include "tile_counters.h"
#include "torchlass/epilogue/functors.h"
#include "torchlass/gemm/activation_gradient.h"
#include "torchlass/gemm/aligner.h"
#include "torchlass/gemm/repacker.h"
#include "torchlass/gemm/slice_reducer.h"

namespace torchlass::runtime {
namespace {

bool has_dependent_launch(Stream stream) {
  int major = 0;
  check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, stream.device),
             "inspecting the device");
  return major >= 9;
}

// fp32 results that the parts of a split K leave in the workspace, in rows padded to whole quads.
struct Partials {
  int parts, batches;
  Coord extent;

  Coord padded() const { return {extent.row, round_up(extent.col, 4)}; }
  size_t floats() const {
    return parts > 1 ? size_t(parts) * batches * extent.row * padded().col : 0;
  }
};

Partials output_partials(const Plan& plan, const gemm::Arguments& args) {
  return {plan.schedule.slices, args.epilogue.batches, args.epilogue.extent};
}

Partials sum_partials(const Plan& plan, const gemm::Arguments& args) {
  const int parts = args.sums.destination ? plan.schedule.slices * plan.schedule.cluster_splits : 0;
  return {parts, 1, {1, args.epilogue.extent.transposed_if(args.sums.of_b).row}};
}

void reduce(const float* partials, int parts, DType dtype, const epilogue::Arguments& args,
            Stream stream) {
  const auto launcher = [&]<class Element>(Element) {
    using OutputOp = epilogue::LinearCombination;
    return args.float_output ? gemm::launch_slice_reducer<OutputOp, Element, float>
                             : gemm::launch_slice_reducer<OutputOp, Element, Element>;
  };
  const auto launch = dtype == DType::kFloat16    ? launcher(float16{})
                      : dtype == DType::kBFloat16 ? launcher(bfloat16{})
                                                  : launcher(float32{});
  launch(partials, parts, args, has_dependent_launch(stream), stream.handle);
}

}  // namespace

size_t workspace_bytes(const Plan& plan, const gemm::Arguments& args) {
  return sizeof(float) * (output_partials(plan, args).floats() + sum_partials(plan, args).floats());
}

void run(const Plan& plan, DType dtype, const gemm::Arguments& args, void* workspace,
         Stream stream) {
  bind_context(stream.device);
  gemm::Schedule schedule = plan.schedule;
  schedule.start_early = has_dependent_launch(stream);
  if (plan.dynamic_tiles) schedule.tile_counter = tile_counter(stream);

  const Partials output = output_partials(plan, args), sums = sum_partials(plan, args);
  float* const output_slices = static_cast<float*>(workspace);
  float* const sum_slices = output_slices + output.floats();
  gemm::Arguments first_pass = args;
  if (output.parts > 1) {
    const Coord extent = output.padded();
    first_pass.epilogue = {
        .extent = extent, .batches = output.batches * output.parts, .float_output = true};
    first_pass.epilogue.outputs[0] = {output_slices,
                                      {int64_t{extent.row} * extent.col, extent.col, 1}};
  }
  if (sums.parts > 1) first_pass.sums = {sum_slices, true, args.sums.of_b};
  plan.kernel->launch(first_pass, schedule, plan.resident_clusters, stream.handle);

  if (output.parts > 1) reduce(output_slices, output.parts, dtype, args.epilogue, stream);
  if (sums.parts > 1) {
    epilogue::Arguments total{.extent = sums.extent, .float_output = args.sums.is_float};
    total.outputs[0] = {args.sums.destination, {0, 0, 1}};
    reduce(sum_slices, sums.parts, dtype, total, stream);
  }
}

int64_t repacked_row_bytes(int depth, bool in_pieces) {
  return round_up<int64_t>(depth, gemm::kFloatDepth) *
         (in_pieces ? kPieces * sizeof(bfloat16) : sizeof(float));
}

void repack(const TensorView<const void>& from, void* to, bool in_pieces, Stream stream) {
  bind_context(stream.device);
  const int64_t row = repacked_row_bytes(from.extent.col, in_pieces);
  gemm::launch_repacker(from.as<const float>(),
                        {static_cast<char*>(to), {from.extent.row * row, row, 1}}, in_pieces,
                        stream.handle);
}

void activation_gradient(DType dtype, const void* gradient, const void* pre, void* result,
                         int64_t count, epilogue::Activation activation, Stream stream) {
  bind_context(stream.device);
  const auto launch = [&]<class Element>(Element) {
    gemm::launch_activation_gradient(static_cast<const Element*>(gradient),
                                     static_cast<const Element*>(pre),
                                     static_cast<Element*>(result), count, activation,
                                     has_dependent_launch(stream), stream.handle);
  };
  dtype == DType::kFloat16    ? launch(float16{})
  : dtype == DType::kBFloat16 ? launch(bfloat16{})
                              : launch(float32{});
}

void align(const TensorView<const void>& from, const TensorRef<void>& to, Stream stream) {
  bind_context(stream.device);
  gemm::launch_aligner(from.as<const uint16_t>(), to.as<uint16_t>(), has_dependent_launch(stream),
                       stream.handle);
}

}  // namespace torchlass::runtime
