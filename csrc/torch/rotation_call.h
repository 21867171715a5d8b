#pragma once

#include "row_pass.h"

namespace torchlass::binding {

// What RoPE's forward and backward and decoding's attention have in common. Backward's `query` and
// `key` are gradients, and attention's angles may be undefined.
struct RotationCall {
  const at::Tensor &query, &key, &cos, &sin;
  const OptionalTensor &query_weight, &key_weight;
  double epsilon, weight_offset;
  bool interleaved;

  // For RoPE outside attention. If it has no norm, its heads may be wider than a warp holds.
  void check_alone() const {
    const bool has_norm = is_given(query_weight) || is_given(key_weight);
    check(has_norm ? pass::kMaxHeadWidth : pass::kMaxRowWidth);
  }

  void check(int most_width = pass::kMaxHeadWidth) const {
    TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && (!cos.defined() || cos.dim() == 3),
                "torchlass: queries and keys need 4 dimensions and angles 3, but the shapes are ",
                query.sym_sizes(), ", ", key.sym_sizes(), " and ", cos.sym_sizes());
    const c10::SymInt batches = query.sym_size(0), positions = query.sym_size(2),
                      width = query.sym_size(3);
    check_kernel_dtype(query);
    check_width("a head's width", width, 8, most_width);
    check_beside(query, "the keys", key, {batches, key.sym_size(1), positions, width});
    if (cos.defined()) {
      check_width("the number of angles", cos.sym_size(2), interleaved ? 8 : 16, width);
      check_beside(query, "cos", cos,
                   {cos.sym_size(0) == 1 ? 1 : batches, positions, cos.sym_size(2)});
      check_beside(query, "sin", sin, cos.sym_sizes());
    }
    check_beside(query, "the queries' weight", query_weight, width);
    check_beside(query, "the keys' weight", key_weight, width);
    TORCH_CHECK(query.sym_size(1) > 0 && key.sym_size(1) > 0,
                "torchlass: a rotation needs at least one head");
  }

  static at::Tensor empty_heads(const at::Tensor& like, at::ScalarType dtype) {
    const c10::SymInt width = like.sym_size(3), token = like.sym_size(1) * width;
    at::Tensor result =
        allocate(like, like.sym_sizes(), {like.sym_size(2) * token, width, token, 1}, dtype);
    check_kernel_dtype(result);
    return result;
  }

  pass::Rotation lower(RowPass& lowering, const at::Tensor& query_output,
                       const at::Tensor& key_output) const {
    const auto heads = [&](const at::Tensor& like, const at::Tensor& output,
                           const OptionalTensor& weight) {
      return pass::Heads{.count = checked_extent(like.size(1)),
                         .weight = lowering.strided(weight),
                         .output = lowering.strided(output)};
    };
    return {checked_extent(query.size(0)),
            checked_extent(query.size(2)),
            int(query.size(3)),
            cos.defined() ? int(cos.size(2)) : 0,
            {heads(query, query_output, query_weight), heads(key, key_output, key_weight)},
            lowering.strided(cos),
            lowering.strided(sin),
            float(epsilon),
            float(weight_offset),
            interleaved};
  }
};

}  // namespace torchlass::binding
