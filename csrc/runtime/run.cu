#include <random>

#include "context.h"
#include "elements.h"
#include "runtime.h"
#include "tile_counters.h"
#include "torchlass/epilogue/functors.h"
#include "torchlass/pass/activation_gradient.h"
#include "torchlass/pass/aligner.h"
#include "torchlass/pass/part_reducer.h"
#include "torchlass/pass/repacker.h"
#include "torchlass/pass/slice_reducer.h"

namespace torchlass::runtime {
namespace {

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
  const gemm::Schedule& schedule = plan.schedule;
  const int parts = schedule.slices * schedule.cluster_splits * schedule.stream.most_parts;
  return {args.sums.destination ? parts : 0,
          1,
          {1, args.epilogue.extent.transposed_if(args.sums.of_b).row}};
}

size_t stream_floats(const Plan& plan) {
  const gemm::Schedule& schedule = plan.schedule;
  const int blocks = plan.resident_clusters * schedule.cluster.row * schedule.cluster.col;
  return schedule.stream.most_parts > 1 ? blocks * (plan.kernel->stream_bytes / sizeof(float)) : 0;
}

// What tells a live count of stream-K from whatever a workspace held before. Its top half is a
// signalling NaN, which no arithmetic leaves behind.
uint64_t stream_token() {
  static const uint64_t token = [] {
    std::random_device random;
    return uint64_t{0xff800001u | (random() & 0x3fffff)} << 32 | (random() & ~0xffu);
  }();
  return token;
}

// An epilogue's reduction has one row of the workspace for each part.
pass::PartReducerParams reduction_parts(const Launch& launch, int index) {
  const epilogue::Arguments& io = launch.args.epilogue;
  if (!io.reductions[index]) return {};
  const bool of_columns = !launch.reductions[index].of_rows;
  const Coord extent = io.extent.transposed_if(of_columns);
  const int span = launch.plan.kernel->reduction_span.transposed_if(of_columns).col;
  return {nullptr, io.reductions[index], ceil_div(extent.col, span), extent.row,
          of_columns ? nullptr : launch.args.leading_rows};
}

template <class In, class Out>
using PlainOp = epilogue::Op<epilogue::LinearCombination,
                             List<epilogue::RowVector<In>, epilogue::Source<Out>>, List<Out>>;

void reduce(const float* partials, int parts, DType dtype, const epilogue::Arguments& args,
            Stream stream) {
  with_element(dtype, [&]<class Element>(Element) {
    const auto launch = args.float_output ? pass::launch_slice_reducer<PlainOp<Element, float>>
                                          : pass::launch_slice_reducer<PlainOp<Element, Element>>;
    launch(partials, parts, args, has_dependent_launch(stream), stream.handle);
  });
}

}  // namespace

size_t workspace_bytes(const Launch& launch) {
  size_t floats = stream_floats(launch.plan) + output_partials(launch.plan, launch.args).floats() +
                  sum_partials(launch.plan, launch.args).floats();
  for (size_t i = 0; i < launch.reductions.size(); ++i) {
    const auto reduction = reduction_parts(launch, i);
    floats += size_t(reduction.parts) * reduction.length;
  }
  return sizeof(float) * floats;
}

void run(const Launch& launch, void* workspace, Stream stream) {
  const auto& [plan, dtype, args, reductions] = launch;
  bind_context(stream.device);
  gemm::Schedule schedule = plan.schedule;
  schedule.start_early = has_dependent_launch(stream);
  if (plan.dynamic_tiles) schedule.tile_counter = tile_counter(stream);

  const Partials output = output_partials(plan, args), sums = sum_partials(plan, args);
  schedule.stream = {schedule.stream.most_parts, plan.resident_clusters, workspace, stream_token()};
  float* const output_slices = static_cast<float*>(workspace) + stream_floats(plan);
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
  Array<pass::PartReducerParams, epilogue::kMaxReductions> parts{};
  float* free = sum_slices + sums.floats();
  for (size_t i = 0; i < reductions.size(); ++i) {
    parts[i] = reduction_parts(launch, i);
    if (parts[i].result) parts[i].partials = first_pass.epilogue.reductions[i] = free;
    free += size_t(parts[i].parts) * parts[i].length;
  }
  plan.kernel->launch(first_pass, schedule, plan.resident_clusters, stream.handle);

  for (size_t i = 0; i < reductions.size(); ++i) {
    const auto finish = reductions[i].is_max ? pass::launch_part_reducer<epilogue::Max>
                                             : pass::launch_part_reducer<epilogue::Sum>;
    if (parts[i].result) finish(parts[i], schedule.start_early, stream.handle);
  }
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
  pass::launch_repacker(from.as<const float>(),
                        {static_cast<char*>(to), {from.extent.row * row, row, 1}}, in_pieces,
                        stream.handle);
}

void activation_gradient(DType dtype, const void* gradient, const void* pre, void* result,
                         int64_t count, epilogue::Activation activation, Stream stream) {
  bind_context(stream.device);
  with_element(dtype, [&]<class Element>(Element) {
    pass::launch_activation_gradient(static_cast<const Element*>(gradient),
                                     static_cast<const Element*>(pre),
                                     static_cast<Element*>(result), count, activation,
                                     has_dependent_launch(stream), stream.handle);
  });
}

void align(const TensorView<const void>& from, const TensorRef<void>& to, Stream stream) {
  bind_context(stream.device);
  pass::launch_aligner(from.as<const uint16_t>(), to.as<uint16_t>(), has_dependent_launch(stream),
                       stream.handle);
}

}  // namespace torchlass::runtime
