// The primitives of residual.h.
#include "norm_call.h"
#include "residual.h"

namespace torchlass::binding {
namespace {

void check_residual(const at::Tensor& like, const OptionalTensor& branch,
                    const OptionalTensor& scale) {
  TORCH_CHECK(like.dim() > 0, "torchlass: a residual needs at least one dimension");
  check_kernel_dtype(like);
  check_width("a residual's width", like.sym_size(-1), 8, pass::kMaxRowWidth);
  check_beside(like, "the branch", branch, like.sym_sizes());
  check_vectors(like, "the scale", scale);
}

pass::Residual lower_residual(RowPass& lowering, const at::Tensor& like,
                              const OptionalTensor& branch, const OptionalTensor& scale,
                              float factor) {
  return {.rows = rows_in(like),
          .width = int(like.size(-1)),
          .samples = rows_in(scale),
          .summand = {.branch = lowering.folded(branch), .factor = factor},
          .scale = lowering.folded(scale)};
}

}  // namespace

at::Tensor add_residual_kernel(const at::Tensor& branch, const at::Tensor& stream,
                               const OptionalTensor& scale, double factor, at::ScalarType dtype) {
  check_residual(stream, branch, scale);
  at::Tensor sum = empty_if(dtype, stream.sym_sizes(), stream);
  if (stream.is_meta() || stream.numel() == 0) return sum;
  RowPass lowering(stream);
  pass::Residual work = lower_residual(lowering, stream, branch, scale, factor);
  work.stream = lowering.folded(stream), work.summand.sum = lowering.folded(sum);
  runtime::add_residual(work, stream_if_on_cuda(stream));
  return sum;
}

TwoTensors add_residual_backward_kernel(const at::Tensor& grad, const OptionalTensor& branch,
                                        const OptionalTensor& scale, const OptionalTensor& mask,
                                        double factor, OptionalDType of_branch,
                                        OptionalDType of_scale) {
  check_residual(grad, branch, scale);
  check_mask(grad, mask);
  TORCH_CHECK(!of_scale || (is_given(branch) && is_given(scale)),
              "torchlass: a scale's gradient needs both the scale and the branch");
  const at::Tensor dbranch = empty_if(of_branch, grad.sym_sizes(), grad),
                   dscale = empty_if(of_scale, (of_scale ? *scale : grad).sym_sizes(), grad);
  if (grad.is_meta()) return {dbranch, dscale};
  if (grad.numel() == 0) return {dbranch, dscale.zero_()};
  RowPass lowering(grad);
  pass::Residual work = lower_residual(lowering, grad, branch, scale, factor);
  work.gradient = lowering.folded(grad), work.of_scale = lowering.folded(dscale);
  work.summand.mask = lowering.mask(mask), work.summand.of_branch = lowering.folded(dbranch);
  runtime::add_residual_backward(work, lowering.scratch(), stream_if_on_cuda(grad));
  return {dbranch, dscale};
}

ThreeTensors normalize_sum_kernel(const at::Tensor& branch, const at::Tensor& stream,
                                  const OptionalTensor& weight, const OptionalTensor& bias,
                                  double factor, double epsilon, double weight_offset, bool centers,
                                  at::ScalarType dtype, OptionalDType of_sum) {
  const NormCall call(stream, weight, bias, {}, weight_offset, centers, pass::kMaxFusedWidth);
  check_beside(stream, "the branch", branch, stream.sym_sizes());
  const at::Tensor sum = empty_if(of_sum, stream.sym_sizes(), stream);
  const auto [output,
              statistics] = call.run(epsilon, dtype, of_sum.has_value(), [&](RowPass& lowering) {
    return pass::Summand{
        .branch = lowering.folded(branch), .sum = lowering.folded(sum), .factor = float(factor)};
  });
  return {output, sum, statistics};
}

FourTensors normalize_sum_backward_kernel(const at::Tensor& grad, const at::Tensor& sum,
                                          const at::Tensor& statistics,
                                          const OptionalTensor& weight, const OptionalTensor& mask,
                                          double factor, double weight_offset, bool centers,
                                          OptionalDType of_branch, at::ScalarType of_stream,
                                          OptionalDType of_weight, OptionalDType of_bias) {
  const NormCall call(sum, weight, {}, {}, weight_offset, centers, pass::kMaxFusedWidth);
  check_mask(sum, mask);
  const at::Tensor dbranch = empty_if(of_branch, sum.sym_sizes(), sum);
  const auto [dstream, dweight, dbias, _] =
      call.run_backward(grad, statistics, {of_stream, of_weight, of_bias}, [&](RowPass& lowering) {
        return pass::Summand{.of_branch = lowering.folded(dbranch),
                             .mask = lowering.mask(mask),
                             .factor = float(factor)};
      });
  return {dbranch, dstream, dweight, dbias};
}

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag, at::Tag::flexible_layout};
  library.def(
      "add_residual(Tensor branch, Tensor stream, Tensor? scale, float factor, ScalarType dtype) "
      "-> Tensor",
      tags);
  library.def(
      "add_residual_backward(Tensor grad, Tensor? branch, Tensor? scale, Tensor? mask, "
      "float factor, ScalarType? of_branch, ScalarType? of_scale) -> (Tensor, Tensor)",
      tags);
  library.def(
      "normalize_sum(Tensor branch, Tensor stream, Tensor? weight, Tensor? bias, float factor, "
      "float epsilon, float weight_offset, bool centers, ScalarType dtype, ScalarType? of_sum) "
      "-> (Tensor, Tensor, Tensor)",
      tags);
  library.def(
      "normalize_sum_backward(Tensor grad, Tensor sum, Tensor statistics, Tensor? weight, "
      "Tensor? mask, float factor, float weight_offset, bool centers, ScalarType? of_branch, "
      "ScalarType of_stream, ScalarType? of_weight, ScalarType? of_bias) "
      "-> (Tensor, Tensor, Tensor, Tensor)",
      tags);
  define_everywhere(library, "add_residual", TORCH_FN(add_residual_kernel));
  define_everywhere(library, "add_residual_backward", TORCH_FN(add_residual_backward_kernel));
  define_everywhere(library, "normalize_sum", TORCH_FN(normalize_sum_kernel));
  define_everywhere(library, "normalize_sum_backward", TORCH_FN(normalize_sum_backward_kernel));
}

}  // namespace torchlass::binding
