#include <algorithm>
#include <utility>

#include "passes.h"
#include "torchlass/pass/caster.h"
#include "torchlass/pass/norm.h"
#include "torchlass/pass/placer.h"
#include "torchlass/pass/rope.h"
#include "torchlass/pass/row_sum.h"
#include "torchlass/pass/wide_rope.h"
#include "torchlass/reference/rows.h"

namespace torchlass::runtime {
namespace {

template <class Params>
int resident_blocks(void (*kernel)(Params), int threads, Stream stream) {
  bind_context(stream.device);
  int per_sm = 0;
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, kernel, threads, 0),
             "the occupancy query");
  return per_sm * card_of(stream.device).sms;
}

// Puts a workspace with a row for each block in the place of a parameter's gradient.
pass::Shares share_out(pass::Rows& gradient, int blocks, int width, const Scratch& scratch) {
  if (!gradient) return {};
  const pass::Rows partials{scratch(sizeof(float) * blocks * width), pass::Type::kFloat32, {width}};
  return {partials, std::exchange(gradient, partials), blocks};
}

// The same for each sample. A sample's only team writes the gradient itself.
pass::Shares share_out(pass::Rows& gradient, pass::Turns turns, int samples, int width,
                       const Scratch& scratch) {
  if (turns.sample_teams == 1) return {};
  pass::Shares shares = share_out(gradient, samples * turns.sample_teams, width, scratch);
  shares.count = turns.sample_teams;
  return shares;
}

void sum_shares(pass::ShareParams params, int width, Stream stream, int samples = 1) {
  const auto& [first, second] = params.shares.items;
  if (!first.result && !second.result) return;
  params.packs = width / pass::kPackWidth;
  const int threads = round_up(std::max(first.count, second.count), kWarpSize);
  launch_pass(pass::sum_shares, params, 2 * params.packs * samples,
              smaller(threads, params.kThreads), stream);
}

// `teams` has one for each row. This cuts them down to `most`, but leaves each sample at least one.
pass::Turns turns_of(pass::Teams teams, int samples, int most) {
  const int sample_rows = teams.count / samples,
            sample_teams = std::clamp(most / samples, 1, sample_rows);
  teams.count = samples * sample_teams;
  return {teams, sample_rows, sample_teams};
}

int resident_teams(auto kernel, const pass::Teams& teams, Stream stream) {
  return resident_blocks(kernel, teams.threads(), stream) * teams.per_block;
}

void with_type_of_heads(const pass::Rotation& rotation, auto body) {
  const auto& [q, k] = rotation.heads.items;
  with_common_type({q.input, q.gradient, q.output, k.input, k.gradient, k.output}, body);
}

void rotate_wide(const pass::Rotation& rotation, bool is_backward, Stream stream) {
  const int64_t tokens = int64_t{rotation.batches} * rotation.positions;
  const int64_t heads = std::max(rotation.heads[0].count, rotation.heads[1].count);
  require(tokens < 1 << 30 && heads * rotation.width < 1 << 30,
          "a rotation may have fewer than 2**30 tokens, and as many values in each");
  launch_pass(pass::rotate_wide, pass::WideRopeParams{rotation, is_backward}, tokens,
              pass::WideRopeParams::kThreads, stream);
}

void with_type_of_residual(const pass::Residual& residual, auto body) {
  const pass::Summand& summand = residual.summand;
  with_common_type({residual.stream, residual.scale, residual.gradient, summand.branch, summand.sum,
                    summand.of_branch},
                   body);
}

// The fusion's Params if it is of this kind, and otherwise empty ones.
template <class Params>
Params part_of(const NormFusion& fusion) {
  return std::holds_alternative<Params>(fusion) ? std::get<Params>(fusion) : Params{};
}

// Calls `body` with the tensors' type, the fusion's policy, and that one's Params.
void with_policy(const pass::NormGradient& tensors, const NormFusion& fusion, auto body) {
  const pass::Norm& norm = tensors.norm;
  const auto summand = part_of<pass::Summand>(fusion);
  const auto gate = part_of<pass::NormGate>(fusion);
  with_common_type(
      {norm.input, norm.weight, norm.bias, norm.addend, norm.output, tensors.gradient,
       tensors.result, summand.branch, summand.sum, summand.of_branch, gate.values, gate.of_values},
      [&]<class Element>(Element element) {
        const typename pass::Alone<Element>::Params nothing{};
        if (std::holds_alternative<pass::Summand>(fusion))
          return body(element, pass::OfSum<Element>{}, summand);
        if (gate.values) return body(element, pass::Gated<Element>{}, gate);
        if (norm.samples > 1) return body(element, pass::PerSample<Element>{}, nothing);
        body(element, pass::Alone<Element>{}, nothing);
      });
}

}  // namespace

void normalize(const pass::Norm& norm, const NormFusion& fusion, std::optional<Stream> stream) {
  if (!stream)
    return reference::normalize(norm, part_of<pass::Summand>(fusion),
                                part_of<pass::NormGate>(fusion));
  with_policy({norm}, fusion, [&]<class Element, class Fusion>(Element, Fusion, auto fused) {
    const pass::Teams teams(norm.width, Fusion::kPacks, norm.rows);
    launch_pass(pass::normalize<Element, Fusion>, pass::NormParams<Fusion>{norm, fused, teams},
                teams.blocks(), teams.threads(), *stream);
  });
}

void normalize_backward(const pass::NormGradient& gradient, const NormFusion& fusion,
                        const Scratch& scratch, std::optional<Stream> stream) {
  if (!stream)
    return reference::normalize_backward(gradient, part_of<pass::Summand>(fusion),
                                         part_of<pass::NormGate>(fusion));
  const int width = gradient.norm.width, samples = gradient.norm.samples;
  with_policy(gradient, fusion, [&]<class Element, class Fusion>(Element, Fusion, auto fused) {
    const auto kernel = pass::normalize_backward<Element, Fusion>;
    const pass::Teams teams(width, Fusion::kPacks, gradient.norm.rows);
    const pass::Turns turns = turns_of(teams, samples, resident_teams(kernel, teams, *stream));
    pass::NormGradientParams<Fusion> params{gradient, fused, turns};
    const pass::ShareParams shares{{share_out(params.of_weight, turns, samples, width, scratch),
                                    share_out(params.of_bias, turns, samples, width, scratch)}};
    launch_pass(kernel, params, turns.blocks(), turns.threads(), *stream);
    sum_shares(shares, width, *stream, samples);
  });
}

void add_residual(const pass::Residual& residual, std::optional<Stream> stream) {
  if (!stream) return reference::add_residual(residual);
  with_type_of_residual(residual, [&]<class Element>(Element) {
    const pass::Teams teams(residual.width, pass::kRowPacks, residual.rows);
    launch_pass(pass::add_residual<Element>, pass::ResidualParams{residual, teams}, teams.blocks(),
                teams.threads(), *stream);
  });
}

void add_residual_backward(const pass::Residual& residual, const Scratch& scratch,
                           std::optional<Stream> stream) {
  if (!stream) return reference::add_residual(residual);
  const int rows = residual.rows, width = residual.width, samples = residual.samples;
  with_type_of_residual(residual, [&]<class Element>(Element) {
    const auto kernel = pass::add_residual_backward<Element>;
    const pass::Teams teams(width, pass::kRowPacks, rows);
    const pass::Turns turns =
        turns_of(teams, samples, residual.of_scale ? resident_teams(kernel, teams, *stream) : rows);
    pass::ResidualGradientParams params{residual, turns};
    const pass::ShareParams shares{
        {share_out(params.residual.of_scale, turns, samples, width, scratch)}};
    launch_pass(kernel, params, turns.blocks(), turns.threads(), *stream);
    sum_shares(shares, width, *stream, samples);
  });
}

void rotate(const pass::Rotation& rotation, std::optional<Stream> stream) {
  if (!stream) return reference::rotate(rotation, false);
  if (rotation.width > pass::kMaxHeadWidth) return rotate_wide(rotation, false, *stream);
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
  if (rotation.width > pass::kMaxHeadWidth) return rotate_wide(rotation, true, *stream);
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
