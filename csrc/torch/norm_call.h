// A norm's tensors: their checks, its results and its launch, whatever else that pass does.
#pragma once

#include "row_pass.h"
#include "rows.h"

namespace torchlass::binding {

inline runtime::NormFusion no_fusion(RowPass&) { return {}; }

// `fusion(lowering)` gives the pass's runtime::NormFusion, and is called only if there is a launch.
class NormCall {
 public:
  NormCall(const at::Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
           const OptionalTensor& addend, double weight_offset, bool centers,
           int most_width = pass::kMaxRowWidth)
      : input_(input),
        weight_(weight),
        bias_(bias),
        addend_(addend),
        weight_offset_(weight_offset),
        centers_(centers) {
    TORCH_CHECK(input.dim() > 0, "torchlass: a norm's input needs at least one dimension");
    check_kernel_dtype(input);
    check_width("a norm's width", input.sym_size(-1), 8, most_width);
    check_vectors(input, is_given(weight) ? "the weight" : "the bias", vector());
    if (is_given(weight)) check_beside(input, "the bias", bias, weight->sym_sizes());
    check_beside(input, "the residual", addend, input.sym_sizes());
  }

  // The output and the statistics.
  TwoTensors run(double epsilon, OptionalDType dtype, bool for_backward, auto fusion) const {
    const at::Tensor output = empty_if(dtype, input_.sym_sizes(), input_);
    const at::Tensor statistics = empty_if(for_backward ? OptionalDType(at::kFloat) : std::nullopt,
                                           statistics_sizes(), input_);
    if (!input_.is_meta() && input_.numel() > 0) {
      RowPass lowering(input_);
      pass::Norm norm = lower(lowering, output, statistics);
      norm.epsilon = epsilon;
      runtime::normalize(norm, fusion(lowering), stream_if_on_cuda(input_));
    }
    return {output, statistics};
  }

  struct Wanted {
    OptionalDType of_input, of_weight, of_bias, result;
  };

  FourTensors run_backward(const at::Tensor& grad, const at::Tensor& statistics,
                           const Wanted& wanted, auto fusion) const {
    check_beside(input_, "the gradient", grad, input_.sym_sizes());
    check_beside(input_, "the statistics", statistics, statistics_sizes());
    check_dtype("the statistics", statistics, at::kFloat);
    const c10::SymIntArrayRef sizes = input_.sym_sizes(),
                              of_vector = is_given(vector()) ? vector()->sym_sizes()
                                                             : sizes.slice(sizes.size() - 1);
    const at::Tensor dx = empty_if(wanted.of_input, sizes, input_),
                     result = empty_if(wanted.result, sizes, input_);
    const at::Tensor dweight = empty_if(wanted.of_weight, of_vector, input_),
                     dbias = empty_if(wanted.of_bias, of_vector, input_);
    if (input_.is_meta()) return {dx, dweight, dbias, result};
    if (input_.numel() == 0) return {dx, dweight.zero_(), dbias.zero_(), result};

    RowPass lowering(input_);
    const at::Tensor dense = statistics.contiguous();
    runtime::normalize_backward(
        {lower(lowering, dx, dense), lowering.folded(grad), lowering.folded(dweight),
         lowering.folded(dbias), lowering.folded(result)},
        fusion(lowering), lowering.scratch(), stream_if_on_cuda(input_));
    return {dx, dweight, dbias, result};
  }

 private:
  const OptionalTensor& vector() const { return is_given(weight_) ? weight_ : bias_; }

  c10::SymDimVector statistics_sizes() const {
    c10::SymDimVector sizes(input_.sym_sizes());
    sizes.back() = 2;
    return sizes;
  }

  pass::Norm lower(RowPass& lowering, const at::Tensor& output,
                   const at::Tensor& statistics) const {
    return {.rows = rows_in(input_),
            .width = int(input_.size(-1)),
            .samples = rows_in(vector()),
            .input = lowering.folded(input_),
            .weight = lowering.folded(weight_),
            .bias = lowering.folded(bias_),
            .addend = lowering.folded(addend_),
            .output = lowering.folded(output),
            .statistics = statistics.numel() ? static_cast<pass::Statistics*>(statistics.data_ptr())
                                             : nullptr,
            .weight_offset = weight_offset_,
            .centers = centers_};
  }

  const at::Tensor& input_;
  OptionalTensor weight_, bias_, addend_;
  float weight_offset_;
  bool centers_;
};

}  // namespace torchlass::binding
