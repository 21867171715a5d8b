// The primitive that decodes a weight in NF4 or FP4. It is not differentiable.
#include "codebook.h"

#include <torch/library.h>

namespace torchlass::binding {
namespace {

at::Tensor decode_codebook_kernel(const c10::List<OptionalTensor>& tensors, at::IntArrayRef sizes,
                                  at::ScalarType dtype) {
  CodebookTensors weight(tensors, sizes, 0);
  const at::Tensor output = empty_if(dtype, {weight.rows, weight.depth}, weight.codes);
  if (output.is_meta() || output.numel() == 0) return output;
  RowPass lowering(output);
  runtime::decode_codebook({weight.lower(), output.numel(), lowering.folded(output)},
                           stream_if_on_cuda(output));
  return output;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  library.def("decode_codebook(Tensor?[] tensors, int[] sizes, ScalarType dtype) -> Tensor",
              {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  define_everywhere(library, "decode_codebook", TORCH_FN(decode_codebook_kernel));
}

}  // namespace torchlass::binding
