// The primitives of packed weights. See Packing for their tensors. Neither is differentiable.
#include "packed.h"

#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "activations.h"
#include "allocation.h"
#include "grouped.h"

namespace torchlass::binding {
namespace {

// In the scales' dtype, with aligned rows.
at::Tensor unpack_kernel(const at::Tensor& values, const at::Tensor& scales,
                         const OptionalTensor& zero_points, int64_t bits, int64_t depth) {
  PackedTensors weight{values, scales, or_undefined(zero_points), bits, depth};
  weight.check();
  c10::SymDimVector sizes(values.sym_sizes());
  sizes.back() = round_up<int64_t>(depth, Chunk::kElements);
  const at::Tensor output = allocate(scales, sizes, scales.scalar_type());
  if (!values.is_meta() && output.numel() > 0) {
    const c10::DeviceGuard guard(values.device());
    const Packing packing = weight.lower();
    const at::Tensor words = weight.values.view(at::kInt);
    checked_extent(output.numel() / output.size(-1));
    runtime::unpack(kernel_dtype(scales),
                    {matrix_view(words).as<const uint32_t>(), packing,
                     static_cast<Chunk*>(output.mutable_data_ptr())},
                    stream_if_on_cuda(values));
  }
  return output.narrow(-1, 0, depth);
}

// Each layer's output, or for a stacked family the gated product of the two. With `ends`, a weight
// has one more dimension for the groups of the input's rows.
std::vector<at::Tensor> packed_gemm_kernel(std::string_view name, const at::Tensor& input,
                                           at::TensorList values, at::TensorList scales,
                                           const c10::List<OptionalTensor>& zero_points,
                                           int64_t bits, const c10::List<OptionalTensor>& biases,
                                           const OptionalTensor& source, const OptionalTensor& ends,
                                           std::string_view activation, std::string_view config) {
  const Family& family = find_family(name);
  const size_t count = values.size(), stacked = family.stacked;
  TORCH_CHECK(family.is_packed && count > 0 && count % stacked == 0 &&
                  count <= stacked * family.segments_n && biases.size() == count,
              "torchlass: ", name, " cannot take these ", count, " packed weights");
  auto weights = packed_weights(input, values, scales, zero_points, bits, 2 + bool(ends));
  GemmCalls calls(count / stacked);
  std::vector<at::Tensor> outputs;
  for (size_t i = 0; i < count; ++i) {
    PackedTensors& weight = weights[i];
    GemmCall& call = calls[i / stacked];
    if (!input.is_meta()) call.packings[i % stacked] = weight.lower();
    (i % stacked ? call.stacked_b : call.b) = weight.values;
    call.row_vectors[i % stacked] = or_undefined(biases[i]);
    if (i % stacked) continue;
    call.family = &family, call.a = input, call.config = {config};
    call.sources[0] = or_undefined(source), call.scalars.beta = 1, call.activation = activation;
    if (!activation.empty()) call.scalars.activation = parse_activation(activation);
    call.sizes = c10::SymDimVector(input.sym_sizes());
    call.sizes.back() = values[i].sym_size(-2);
    outputs.push_back(call.outputs[0] = allocate(input, call.sizes, input.scalar_type()));
  }
  execute_with_groups(calls, ends);
  return outputs;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag, at::Tag::flexible_layout};
  library.def(
      "unpack(Tensor values, Tensor scales, Tensor? zero_points, int bits, int depth) -> Tensor",
      tags);
  library.def(
      "packed_gemm(str family, Tensor input, Tensor[] values, Tensor[] scales, "
      "Tensor?[] zero_points, int bits, Tensor?[] biases, Tensor? source, Tensor? ends, "
      "str activation, str config) -> Tensor[]",
      tags);
  define_everywhere(library, "unpack", TORCH_FN(unpack_kernel));
  define_everywhere(library, "packed_gemm", TORCH_FN(packed_gemm_kernel));
}

}  // namespace torchlass::binding
