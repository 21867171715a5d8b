#include "gated_norm.h"

#include "activations.h"
#include "norm_call.h"

namespace torchlass::binding {

TwoTensors normalize_gated_kernel(const at::Tensor& input, const at::Tensor& gate,
                                  const OptionalTensor& weight, const OptionalTensor& bias,
                                  double epsilon, double weight_offset, bool centers,
                                  at::ScalarType dtype, std::string_view activation,
                                  bool for_backward) {
  const NormCall call(input, weight, bias, {}, weight_offset, centers, pass::kMaxFusedWidth);
  check_beside(input, "the gate", gate, input.sym_sizes());
  const epilogue::Activation function = parse_activation(activation);
  return call.run(epsilon, dtype, for_backward, [&](RowPass& lowering) {
    return pass::NormGate{lowering.folded(gate), {}, function};
  });
}

FourTensors normalize_gated_backward_kernel(const at::Tensor& grad, const at::Tensor& statistics,
                                            const at::Tensor& input, const at::Tensor& gate,
                                            const OptionalTensor& weight,
                                            const OptionalTensor& bias, double weight_offset,
                                            bool centers, std::string_view activation,
                                            OptionalDType of_input, OptionalDType of_gate,
                                            OptionalDType of_weight, OptionalDType of_bias) {
  const NormCall call(input, weight, bias, {}, weight_offset, centers, pass::kMaxFusedWidth);
  check_beside(input, "the gate", gate, input.sym_sizes());
  const epilogue::Activation function = parse_activation(activation);
  const at::Tensor dgate = empty_if(of_gate, input.sym_sizes(), input);
  const auto [dx, dweight, dbias, _] =
      call.run_backward(grad, statistics, {of_input, of_weight, of_bias}, [&](RowPass& lowering) {
        return pass::NormGate{lowering.folded(gate), lowering.folded(dgate), function};
      });
  return {dx, dgate, dweight, dbias};
}

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag, at::Tag::flexible_layout};
  library.def(
      "normalize_gated(Tensor input, Tensor gate, Tensor? weight, Tensor? bias, float epsilon, "
      "float weight_offset, bool centers, ScalarType dtype, str activation, bool for_backward) "
      "-> (Tensor, Tensor)",
      tags);
  library.def(
      "normalize_gated_backward(Tensor grad, Tensor statistics, Tensor input, Tensor gate, "
      "Tensor? weight, Tensor? bias, float weight_offset, bool centers, str activation, "
      "ScalarType? of_input, ScalarType? of_gate, ScalarType? of_weight, ScalarType? of_bias) "
      "-> (Tensor, Tensor, Tensor, Tensor)",
      tags);
  define_everywhere(library, "normalize_gated", TORCH_FN(normalize_gated_kernel));
  define_everywhere(library, "normalize_gated_backward", TORCH_FN(normalize_gated_backward_kernel));
}

}  // namespace torchlass::binding
