// Each primitive checks its inputs and allocates its outputs in one function for all backends, so
// that the fake kernel cannot disagree with the real one.
#include "primitives.h"

#include <ATen/MemoryOverlap.h>
#include <torch/library.h>

#include "activations.h"
#include "allocation.h"
#include "checks.h"
#include "gemm_call.h"

namespace torchlass::binding {
namespace {

void check_sixteen_bits(const at::Tensor& tensor) {
  TORCH_CHECK(is_sixteen_bits(tensor.scalar_type()),
              "torchlass: this operator takes float16 and bfloat16, got ", tensor.scalar_type());
}

// That family has few tiles, so it gets only outputs that fill the GPU with them twice.
bool suits_float_linear(const GemmCall& call) {
  constexpr int64_t kFewestElements = 1 << 22;
  const at::Tensor& a = call.a;
  return a.is_cuda() && is_sixteen_bits(a.scalar_type()) && call.config.text.empty() &&
         call.scalars.alpha != 0 && a.size(-1) > 0 && call.sizes.back() >= 128 &&
         call.rows() >= 128 && call.rows() * call.sizes.back() >= kFewestElements &&
         runtime::has_hopper_kernels(a.get_device());
}

// alpha * a @ b.mT + bias + beta * source, still without its output.
GemmCalls linear_combination(const at::Tensor& a, const at::Tensor& b, const OptionalTensor& bias,
                             const OptionalTensor& source, double alpha, double beta,
                             bool float_output, ConfigRequest config) {
  GemmCalls calls;
  GemmCall& call = calls.emplace_back(plain_call(a, b, float_output));
  call.row_vectors[0] = or_undefined(bias);
  call.scalars.alpha = alpha;
  call.config = config;
  // With beta = 0 the source is not read, so its NaNs do not spread.
  if (is_given(source) && beta != 0) call.sources[0] = *source, call.scalars.beta = beta;
  if (float_output && call.sources[0].defined() && suits_float_linear(call)) {
    static const Family& family = find_family("float_linear");
    call.family = &family;
  }
  return calls;
}

// As in BLAS, alpha = 0 leaves the operands unread, so their infinities give no NaN.
void drop_idle_product(GemmCall& call) {
  if (call.scalars.alpha != 0 || call.a.is_meta()) return;
  call.a = call.a.narrow(-1, 0, 0), call.b = call.b.narrow(-1, 0, 0);
  call.config.required = false;
}

at::Tensor allocate_result(const at::Tensor& a, c10::SymIntArrayRef sizes, bool is_float) {
  return allocate(a, sizes, is_float ? at::kFloat : a.scalar_type());
}

bool shares_storage(const at::Tensor& out, const OptionalTensor& other) {
  return is_given(other) && out.is_alias_of(*other);
}

}  // namespace

at::Tensor allocate_aligned_rows(const at::Tensor& beside, c10::SymIntArrayRef sizes,
                                 at::ScalarType dtype) {
  if (TORCH_GUARD_OR_TRUE((sizes.back() % 8).sym_eq(0))) return allocate(beside, sizes, dtype);
  c10::SymDimVector padded(sizes);
  padded.back() = aligned_stride(sizes.back().guard_int(__FILE__, __LINE__));
  at::Tensor tensor = allocate(beside, padded, dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes,
                                                      c10::SymDimVector(tensor.sym_strides()));
  return tensor;
}

GemmCall plain_call(const at::Tensor& a, const at::Tensor& b, bool float_output) {
  static const Family& family = find_family("linear");
  return {.family = &family,
          .a = a,
          .b = b,
          .sizes = product_sizes(a, b),
          .float_output = float_output || a.scalar_type() == at::kFloat};
}

c10::SymDimVector product_sizes(const at::Tensor& a, const at::Tensor& b) {
  check_operands(a, "b", b, -1);
  TORCH_CHECK(b.dim() == 2 || (b.dim() == 3 && a.dim() == 3 && a.sym_size(0) == b.sym_size(0)),
              "torchlass: b must be a matrix, or both operands batches of one length, got ",
              a.sym_sizes(), " and ", b.sym_sizes());
  c10::SymDimVector sizes(a.sym_sizes().begin(), a.sym_sizes().end());
  sizes.back() = b.sym_size(-2);
  // Before the output is allocated, which would otherwise fail first and name no limit.
  int64_t rows = 1;
  for (size_t dim = b.dim() - 2; dim + 1 < sizes.size(); ++dim)
    rows *= sizes[dim].maybe_as_int().value_or(0);
  checked_extent(rows);
  for (const c10::SymInt& size : b.sym_sizes()) checked_extent(size.maybe_as_int().value_or(0));
  return sizes;
}

at::Tensor gemm_kernel(const at::Tensor& a, const at::Tensor& b, const OptionalTensor& bias,
                       const OptionalTensor& source, double alpha, double beta, bool float_output,
                       std::string_view config, bool config_required, bool b_is_k_by_n) {
  if (b_is_k_by_n)
    return gemm_kernel(a, b.mT(), bias, source, alpha, beta, float_output, config, config_required,
                       false);
  GemmCalls calls =
      linear_combination(a, b, bias, source, alpha, beta, float_output, {config, config_required});
  at::Tensor out = calls[0].outputs[0] = allocate_result(a, calls[0].sizes, float_output);
  drop_idle_product(calls[0]);
  execute(calls);
  return out;
}

void gemm_into_kernel(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                      const OptionalTensor& bias, const OptionalTensor& source, double alpha,
                      double beta, std::string_view config) {
  const bool float_output = out.scalar_type() == at::kFloat;
  check_same_device("out", out, a);
  if (!float_output) check_dtype("out", out, a.scalar_type());
  GemmCalls calls = linear_combination(a, b, bias, source, alpha, beta, float_output, {config});
  const c10::SymIntArrayRef sizes = calls[0].sizes;
  TORCH_CHECK(out.sym_sizes() == sizes, "torchlass: out must have shape ", sizes, ", got ",
              out.sym_sizes());
  if (out.is_meta()) return check(calls[0]);

  at::assert_no_internal_overlap(out);
  const bool plain_rows = out.is_contiguous() || (out.dim() == b.dim() && out.stride(-1) == 1);
  // Each element of a source is read before that same element is written.
  const bool source_is_safe = !shares_storage(out, source) || out.is_set_to(*source);
  if (plain_rows && source_is_safe && !shares_storage(out, a) && !shares_storage(out, b) &&
      !shares_storage(out, bias)) {
    calls[0].outputs[0] = out;
    drop_idle_product(calls[0]);
    execute(calls);
  } else {
    out.copy_(gemm_kernel(a, b, bias, source, alpha, beta, float_output, config, true, false));
  }
}

std::tuple<at::Tensor, at::Tensor> gemm_with_sums_kernel(const at::Tensor& left,
                                                         const at::Tensor& right,
                                                         bool sums_of_right, double alpha,
                                                         bool float_output, bool float_sums,
                                                         std::string_view config) {
  check_sixteen_bits(left);
  check_matrix("left", left);
  check_matrix("right", right);
  TORCH_CHECK(TORCH_GUARD_OR_TRUE((sums_of_right ? left : right).sym_size(1).sym_ne(0)),
              "torchlass: the product may not be empty");
  const at::Tensor a = left.t(), b = right.t();
  GemmCalls calls = linear_combination(a, b, {}, {}, alpha, 0, float_output, {config, false});
  GemmCall& call = calls[0];
  call.outputs[0] = allocate_result(a, call.sizes, float_output);
  call.sums = allocate_result(a, {(sums_of_right ? b : a).sym_size(0)}, float_sums);
  call.sums_of_b = sums_of_right;
  const std::tuple results{call.outputs[0], call.sums};
  execute(calls);
  return results;
}

at::Tensor align_kernel(const at::Tensor& tensor) {
  check_sixteen_bits(tensor);
  TORCH_CHECK(tensor.dim() == 2 || tensor.dim() == 3,
              "torchlass: align takes 2 or 3 dimensions, got ", tensor.sym_sizes());
  at::Tensor copy = allocate_aligned_rows(tensor, tensor.sym_sizes(), tensor.scalar_type());
  if (tensor.is_cuda() && tensor.numel() > 0) align_on_cuda(tensor, copy);
  if (tensor.is_cpu()) copy.copy_(tensor);
  return copy;
}

at::Tensor activation_gradient_kernel(const at::Tensor& grad, const at::Tensor& pre,
                                      std::string_view activation) {
  check_kernel_dtype(pre);
  check_like_input("the gradient", grad, pre);
  TORCH_CHECK(grad.sym_sizes() == pre.sym_sizes(), "torchlass: the gradient must have shape ",
              pre.sym_sizes(), ", but has ", grad.sym_sizes());
  const epilogue::Activation parsed = parse_activation(activation);
  at::Tensor result = allocate(pre, pre.sym_sizes(), pre.scalar_type());
  if (pre.is_meta() || pre.numel() == 0) return result;
  (pre.is_cuda() ? activation_gradient_on_cuda : activation_gradient_on_cpu)(
      grad.contiguous(), pre.contiguous(), result, parsed);
  return result;
}

namespace {

void register_kernels(torch::Library& library) {
  library.impl("gemm", TORCH_FN(gemm_kernel));
  library.impl("gemm_into", TORCH_FN(gemm_into_kernel));
  library.impl("gemm_with_sums", TORCH_FN(gemm_with_sums_kernel));
  library.impl("gemm_fused", TORCH_FN(gemm_fused_kernel));
  library.impl("align", TORCH_FN(align_kernel));
  library.impl("activation_gradient", TORCH_FN(activation_gradient_kernel));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag, at::Tag::flexible_layout};
  library.def(
      "gemm(Tensor a, Tensor b, Tensor? bias=None, Tensor? source=None, float alpha=1., "
      "float beta=1., bool float_output=False, str config='', bool config_required=True, "
      "bool b_is_k_by_n=False) -> Tensor",
      tags);
  library.def(
      "gemm_into(Tensor(a!) out, Tensor a, Tensor b, Tensor? bias=None, Tensor? source=None, "
      "float alpha=1., float beta=1., str config='') -> ()");
  library.def(
      "gemm_with_sums(Tensor left, Tensor right, bool sums_of_right, float alpha, "
      "bool float_output, bool float_sums, str config) -> (Tensor, Tensor)",
      tags);
  library.def(
      "gemm_fused(str family, Tensor[] operands, Tensor?[] row_vectors, Tensor?[] column_vectors, "
      "Tensor?[] sources, str activation, float[] scalars, int outputs, bool float_output, "
      "bool pad_rows, str config, int skipped=0) -> Tensor[]",
      tags);
  library.def("align(Tensor tensor) -> Tensor", tags);
  library.def("activation_gradient(Tensor grad, Tensor pre, str activation) -> Tensor", tags);
}

TORCH_LIBRARY_IMPL(torchlass, CPU, library) { register_kernels(library); }
TORCH_LIBRARY_IMPL(torchlass, CUDA, library) { register_kernels(library); }
TORCH_LIBRARY_IMPL(torchlass, Meta, library) { register_kernels(library); }

}  // namespace torchlass::binding
