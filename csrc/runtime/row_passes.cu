#include <algorithm>
#include <utility>

#include "passes.h"
#include "torchlass/pass/caster.h"
#include "torchlass/pass/norm.h"
#include "torchlass/pass/placer.h"
#include "torchlass/pass/rope.h"
#include "torchlass/pass/row_sum.h"
#include "torchlass/reference/rows.h"

namespace torchlass::runtime {
namespace {

template <class Params>
int resident_blocks(void (*kernel)(Params), int threads, Stream stream) {
  bind_context(stream.device);
  int per_sm = 0;
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, kernel, threads, 0),
             "the occupancy query");
  return per_sm * device_attribute(cudaDevAttrMultiProcessorCount, stream.device);
}

// Puts a workspace with a row for each block in the place of a parameter's gradient.
pass::Shares share_out(pass::Rows& gradient, int blocks, int width, const Scratch& scratch) {
  if (!gradient) return {};
  const pass::Rows partials{scratch(sizeof(float) * blocks * width), pass::Type::kFloat32, {width}};
  return {partials, std::exchange(gradient, partials), blocks};
}

void sum_shares(const pass::ShareParams& params, int width, Stream stream) {
  if (params.shares[0].result || params.shares[1].result)
    launch_pass(pass::sum_shares, params, 2 * width / pass::kPackWidth, params.kThreads, stream);
}

void with_type_of_heads(const pass::Rotation& rotation, auto body) {
  const auto& [q, k] = rotation.heads.items;
  with_common_type({q.input, q.gradient, q.output, k.input, k.gradient, k.output}, body);
}

}  // namespace

void normalize(const pass::Norm& norm, std::optional<Stream> stream) {
  if (!stream) return reference::normalize(norm);
  with_common_type({norm.input, norm.weight, norm.bias, norm.addend, norm.output},
                   [&]<class Element>(Element) {
                     launch_pass(pass::normalize<Element>, norm, norm.rows,
                                 pass::norm_threads(norm.width), *stream);
                   });
}

void normalize_backward(const pass::NormGradient& gradient, const Scratch& scratch,
                        std::optional<Stream> stream) {
  if (!stream) return reference::normalize_backward(gradient);
  const pass::Norm& norm = gradient.norm;
  with_common_type(
      {norm.input, norm.weight, norm.bias, norm.addend, norm.output, gradient.gradient,
       gradient.result},
      [&]<class Element>(Element) {
        const auto kernel = pass::normalize_backward<Element>;
        const int threads = pass::norm_threads(norm.width);
        const int blocks = smaller(norm.rows, resident_blocks(kernel, threads, *stream));
        pass::NormGradient params = gradient;
        const pass::ShareParams shares{{share_out(params.of_weight, blocks, norm.width, scratch),
                                        share_out(params.of_bias, blocks, norm.width, scratch)}};
        launch_pass(kernel, params, blocks, threads, *stream);
        sum_shares(shares, norm.width, *stream);
      });
}

void rotate(const pass::Rotation& rotation, std::optional<Stream> stream) {
  if (!stream) return reference::rotate(rotation, false);
  with_type_of_heads(rotation, [&]<class Element>(Element) {
    const pass::RopeParams params =
        pass::RopeParams::lower(rotation, pass::RopeLane<Element>::kHeads);
    launch_pass(pass::rotate<Element, false>, params, params.blocks[0] + params.blocks[1],
                params.kThreads, *stream);
  });
}

void rotate_backward(const pass::Rotation& rotation, const Scratch& scratch,
                     std::optional<Stream> stream) {
  if (!stream) return reference::rotate(rotation, true);
  with_type_of_heads(rotation, [&]<class Element>(Element) {
    const auto kernel = pass::rotate<Element, true>;
    pass::RopeParams params = pass::RopeParams::lower(rotation, pass::RopeLane<Element>::kHeads);
    pass::ShareParams shares;
    if (rotation.heads[0].of_weight || rotation.heads[1].of_weight) {
      const int64_t all = params.blocks[0] + params.blocks[1],
                    most = resident_blocks(kernel, params.kThreads, *stream);
      for (int side = 0; side < 2; ++side) {
        int& blocks = params.blocks[side];
        blocks = std::clamp<int>(blocks * most / all, 1, blocks);
        shares.shares[side] =
            share_out(params.rotation.heads[side].of_weight, blocks, rotation.width, scratch);
      }
    }
    launch_pass(kernel, params, params.blocks[0] + params.blocks[1], params.kThreads, *stream);
    sum_shares(shares, rotation.width, *stream);
  });
}

void add_rows(const pass::RowSum& sum, std::optional<Stream> stream) {
  if (stream) return launch_pass(pass::add_rows, sum, sum.rows, pass::kRowSumThreads, *stream);
  for (int row = 0; row < sum.rows; ++row) {
    if (const pass::RowTerms terms(sum, row); terms.is_needed()) terms.add_elements(0, 1);
  }
}

void cast_tensors(const pass::Casts& casts, std::optional<Stream> stream) {
  pass::CasterParams params{casts};
  int64_t blocks = 0;
  for (int i = 0; i < casts.kSize; ++i) {
    const auto& [from, to, count] = casts[i];
    for (int64_t at = 0; !stream && at < count; ++at) to.set_element(at, from.element(at));
    params.ends[i] = blocks += ceil_div<int64_t>(count, params.kPacksPerBlock * pass::kPackWidth);
  }
  if (stream) launch_pass(pass::cast_tensors, params, blocks, params.kThreads, *stream);
}

void place_matrices(const pass::Placements& placements, std::optional<Stream> stream) {
  pass::PlacerParams params{placements};
  int blocks = 0;
  for (int i = 0; i < placements.kSize; ++i) {
    const pass::Placement& each = placements[i];
    for (int at = 0; !stream && at < each.count; ++at) each.write<1>(at, 0);
    params.ends[i] = blocks += ceil_div(each.count, params.kElementsPerBlock);
  }
  if (stream) launch_pass(pass::place_matrices, params, blocks, params.kThreads, *stream);
}

}  // namespace torchlass::runtime
