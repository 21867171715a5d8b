// Each primitive checks its inputs and allocates its outputs in one function for all backends, so
// that the fake kernel cannot disagree with the real one.
#include "primitives.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "checks.h"
#include "gemm_call.h"

namespace torchlass::binding {
namespace {

void check_sixteen_bits(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.scalar_type() == at::kHalf || tensor.scalar_type() == at::kBFloat16,
              "torchlass: the kernels take float16 and bfloat16, got ", tensor.scalar_type());
}

void check(const GemmCall& call) {
  const at::Tensor &a = call.a, &b = call.b, &out = call.outputs[0];
  check_sixteen_bits(a);
  for (const at::Tensor& vector : call.vectors.items) {
    if (!vector.defined()) continue;
    check_like_input("the bias", vector, a);
    TORCH_CHECK(vector.dim() == 1 && vector.sym_size(0) == b.sym_size(-2),
                "torchlass: the bias must have shape [", b.sym_size(-2), "], got ",
                vector.sym_sizes());
  }
  for (const at::Tensor& source : call.sources.items) {
    if (!source.defined()) continue;
    check_same_device("the added tensor", source, a);
    check_dtype("the added tensor", source, out.scalar_type());
    check_broadcasts("the added tensor", source, out.sym_sizes());
  }
}

void execute(const GemmCall& call) {
  check(call);
  if (call.a.is_meta() || call.outputs[0].numel() == 0) return;
  call.a.is_cuda() ? run_on_cuda(call) : run_on_cpu(call);
}

GemmCall linear_combination(at::Tensor out, const at::Tensor& a, const at::Tensor& b,
                            const OptionalTensor& bias, const OptionalTensor& source, double alpha,
                            double beta, ConfigRequest config) {
  // With beta = 0 the source is not read, so its NaNs do not spread.
  const bool adds_source = source && source->defined() && beta != 0;
  return {.a = a,
          .b = b,
          .outputs = {std::move(out)},
          .sources = {adds_source ? *source : at::Tensor()},
          .vectors = {bias.value_or(at::Tensor())},
          .scalars = {.alpha = float(alpha), .beta = adds_source ? float(beta) : 0},
          .config = config};
}

bool shares_storage(const at::Tensor& out, const OptionalTensor& other) {
  return other && other->defined() && out.is_alias_of(*other);
}

}  // namespace

c10::SymDimVector product_sizes(const at::Tensor& a, const at::Tensor& b) {
  check_operands(a, "b", b, -1);
  TORCH_CHECK(b.dim() == 2 || (b.dim() == 3 && a.dim() == 3 && a.sym_size(0) == b.sym_size(0)),
              "torchlass: b must be a matrix, or both operands batches of one length, got ",
              a.sym_sizes(), " and ", b.sym_sizes());
  c10::SymDimVector sizes(a.sym_sizes().begin(), a.sym_sizes().end());
  sizes.back() = b.sym_size(-2);
  return sizes;
}

at::Tensor gemm_kernel(const at::Tensor& a, const at::Tensor& b, const OptionalTensor& bias,
                       const OptionalTensor& source, double alpha, double beta, bool float_output,
                       std::string_view config, bool config_required) {
  at::Tensor out = at::empty_symint(product_sizes(a, b),
                                    a.options().dtype(float_output ? at::kFloat : a.scalar_type()));
  execute(linear_combination(out, a, b, bias, source, alpha, beta, {config, config_required}));
  return out;
}

void gemm_into_kernel(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                      const OptionalTensor& bias, const OptionalTensor& source, double alpha,
                      double beta, std::string_view config) {
  const bool float_output = out.scalar_type() == at::kFloat;
  check_same_device("out", out, a);
  if (!float_output) check_dtype("out", out, a.scalar_type());
  const c10::SymDimVector sizes = product_sizes(a, b);
  TORCH_CHECK(out.sym_sizes() == c10::SymIntArrayRef(sizes), "torchlass: out must have shape ",
              c10::SymIntArrayRef(sizes), ", got ", out.sym_sizes());
  const GemmCall call = linear_combination(out, a, b, bias, source, alpha, beta, {config});
  if (out.is_meta()) return check(call);

  at::assert_no_internal_overlap(out);
  const bool plain_rows = out.is_contiguous() || (out.dim() == b.dim() && out.stride(-1) == 1);
  // Each element of a source is read before that same element is written.
  const bool source_is_safe = !shares_storage(out, source) || out.is_set_to(*source);
  if (plain_rows && source_is_safe && !shares_storage(out, a) && !shares_storage(out, b) &&
      !shares_storage(out, bias)) {
    execute(call);
  } else {
    out.copy_(gemm_kernel(a, b, bias, source, alpha, beta, float_output, config, true));
  }
}

at::Tensor align_kernel(const at::Tensor& tensor) {
  check_sixteen_bits(tensor);
  TORCH_CHECK(tensor.dim() == 2 || tensor.dim() == 3,
              "torchlass: align takes 2 or 3 dimensions, got ", tensor.sym_sizes());
  const int64_t row_stride = aligned_stride(tensor.sym_size(-1).guard_int(__FILE__, __LINE__));
  c10::SymDimVector padded(tensor.sym_sizes().begin(), tensor.sym_sizes().end());
  padded.back() = row_stride;
  // The last row has its padding too, since the kernel writes whole chunks.
  at::Tensor copy = at::empty_symint(padded, tensor.options());
  copy.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sym_sizes(),
                                                    c10::SymDimVector(copy.sym_strides()));

  if (tensor.is_cuda() && tensor.numel() > 0) align_on_cuda(tensor, copy);
  if (tensor.is_cpu()) copy.copy_(tensor);
  return copy;
}

namespace {

void register_kernels(torch::Library& library) {
  library.impl("gemm", TORCH_FN(gemm_kernel));
  library.impl("gemm_into", TORCH_FN(gemm_into_kernel));
  library.impl("align", TORCH_FN(align_kernel));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag, at::Tag::flexible_layout};
  library.def(
      "gemm(Tensor a, Tensor b, Tensor? bias=None, Tensor? source=None, float alpha=1., float "
      "beta=1., "
      "bool float_output=False, str config='', bool config_required=True) -> Tensor",
      tags);
  library.def(
      "gemm_into(Tensor(a!) out, Tensor a, Tensor b, Tensor? bias=None, Tensor? source=None, float "
      "alpha=1., "
      "float beta=1., str config='') -> ()");
  library.def("align(Tensor tensor) -> Tensor", tags);
}

TORCH_LIBRARY_IMPL(torchlass, CPU, library) { register_kernels(library); }
TORCH_LIBRARY_IMPL(torchlass, CUDA, library) { register_kernels(library); }
TORCH_LIBRARY_IMPL(torchlass, Meta, library) { register_kernels(library); }

}  // namespace torchlass::binding
