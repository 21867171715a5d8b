#include "operators.h"

#include <ATen/native/Resize.h>
#include <ATen/ops/_unsafe_view.h>
#include <torch/library.h>

#include <algorithm>

#include "checks.h"

namespace torchlass::binding {
namespace {

// A tensor to add to a @ b.mT: the kernels' bias if it is one row, and otherwise their source.
struct Addend {
  OptionalTensor bias, source;

  Addend() = default;
  Addend(const char* name, const at::Tensor& tensor, const at::Tensor& a, const at::Tensor& b,
         double beta, bool float_output) {
    const bool is_float =
        float_output && tensor.scalar_type() == at::kFloat && a.scalar_type() != at::kFloat;
    check_same_device(name, tensor, a);
    if (!is_float) check_dtype(name, tensor, a.scalar_type());
    if (tensor.dim() == 1 && tensor.sym_size(0) == b.sym_size(0) && beta == 1 && !is_float) {
      bias = tensor;
    } else {
      check_broadcasts(name, tensor, product_sizes(a, b));
      source = float_output ? tensor.to(at::kFloat) : tensor;
    }
  }
};

at::Tensor addmm_weight(const at::Tensor& mat1, const at::Tensor& mat2) {
  TORCH_CHECK(mat1.dim() == 2 && mat2.dim() == 2,
              "torchlass: mat1 and mat2 must be matrices, but have shapes ", mat1.sym_sizes(),
              " and ", mat2.sym_sizes());
  check_operands(mat1, "mat2", mat2, 0);
  return mat2.t();
}

bool is_one_trained_matrix(const at::Tensor& tensor) {
  const auto batch = tensor.sym_sizes().slice(0, std::max<int64_t>(tensor.dim() - 2, 0));
  return at::GradMode::is_enabled() && tensor.requires_grad() &&
         std::ranges::all_of(
             batch, [](const c10::SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); });
}

// A broadcast matrix would get a rounded gradient for each batch. Here the other operand's batches
// are rows of one product, so its gradient is one sum. A config was meant for the batched form.
at::Tensor folded_matmul(const at::Tensor& input, const at::Tensor& other, bool float_output,
                         std::string_view config) {
  const auto as_matrix = [](const at::Tensor& tensor) {
    if (tensor.dim() == 1) return tensor.unsqueeze(0);
    return tensor.dim() == 2 ? tensor : tensor.flatten(0, -2);
  };
  const bool of_other = input.dim() > 1 && is_one_trained_matrix(other);
  at::Tensor product = PlainGemm{.a = of_other ? input : other.mT(),
                                 .b = as_matrix(of_other ? other : input),
                                 .b_is_k_by_n = of_other,
                                 .float_output = float_output,
                                 .config = config,
                                 .config_required = false}
                           .run();
  c10::SymDimVector sizes(std::max(input.dim(), other.dim()) - product.dim(), 1);
  if (!of_other) product = product.mT().clone(at::MemoryFormat::Contiguous);
  sizes.append(product.sym_sizes().begin(), product.sym_sizes().end());
  if (input.dim() == 1) sizes.erase(sizes.end() - 2);
  return at::_unsafe_view_symint(product, sizes);
}

void prepare_out(const at::Tensor& out, const at::Tensor& input, bool float_output,
                 c10::SymIntArrayRef sizes) {
  check_same_device("out", out, input);
  check_dtype("out", out, float_output ? at::kFloat : input.scalar_type());
  at::native::resize_output_symint(out, sizes);
}

}  // namespace

bool wants_float(const at::Tensor& input, OptionalDType out_dtype) {
  TORCH_CHECK(!out_dtype || out_dtype == at::kFloat || out_dtype == input.scalar_type(),
              "torchlass: out_dtype must be float32 or the input's dtype ", input.scalar_type(),
              ", got ", *out_dtype);
  return out_dtype == at::kFloat;
}

at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                  OptionalDType out_dtype, std::string_view config) {
  check_operands(input, "the weight", weight, -1);
  TORCH_CHECK(weight.dim() <= 2,
              "torchlass: the weight must have one or two dimensions, but has shape ",
              weight.sym_sizes());
  if (weight.dim() == 1) {
    const OptionalTensor column = bias ? OptionalTensor(bias->unsqueeze(-1)) : bias;
    return linear(input, weight.unsqueeze(0), column, out_dtype, config).squeeze(-1);
  }
  const bool float_output = wants_float(input, out_dtype);
  const Addend addend = bias ? Addend("the bias", *bias, input, weight, 1, float_output) : Addend();
  return PlainGemm{.a = input,
                   .b = weight,
                   .bias = addend.bias,
                   .source = addend.source,
                   .float_output = float_output,
                   .config = config}
      .run();
}

MatmulOperands matmul_operands(const at::Tensor& input, const at::Tensor& other) {
  check_operands(input, "other", other, other.dim() > 1 ? -2 : -1);
  const auto rows = input.sym_sizes().slice(0, input.dim() - 1);
  if (other.dim() == 1) return {input, other.unsqueeze(0), c10::SymDimVector(rows)};
  if (other.dim() == 2) {
    const at::Tensor b = other.t();
    return {input, b, product_sizes(input, b)};
  }

  const at::Tensor matrices = input.dim() == 1 ? input.unsqueeze(0) : input;
  const auto batch_of = [](const at::Tensor& tensor) {
    return tensor.sym_sizes().slice(0, tensor.dim() - 2);
  };
  c10::SymDimVector sizes = at::infer_size_symdimvector(batch_of(matrices), batch_of(other));
  c10::SymInt batches = 1;
  for (const c10::SymInt& size : sizes) batches *= size;
  const auto as_batch = [&](const at::Tensor& tensor) {
    c10::SymDimVector expanded = sizes;
    expanded.append({tensor.sym_size(-2), tensor.sym_size(-1)});
    return tensor.expand_symint(expanded).reshape_symint(
        {batches, tensor.sym_size(-2), tensor.sym_size(-1)});
  };
  const at::Tensor a = as_batch(matrices), b = as_batch(other).mT();
  if (input.dim() > 1) sizes.push_back(input.sym_size(-2));
  sizes.push_back(other.sym_size(-1));
  return {a, b, sizes};
}

at::Tensor matmul(const at::Tensor& input, const at::Tensor& other, OptionalDType out_dtype,
                  std::string_view config) {
  const bool float_output = wants_float(input, out_dtype);
  check_operands(input, "other", other, other.dim() > 1 ? -2 : -1);
  // Where the operands go in as they are, no view comes between one and its float32 gradient.
  if (other.dim() == 2 || (other.dim() == 3 && input.dim() == 3 &&
                           TORCH_GUARD_OR_FALSE(input.sym_size(0).sym_eq(other.sym_size(0))))) {
    return PlainGemm{
        .a = input, .b = other, .b_is_k_by_n = true, .float_output = float_output, .config = config}
        .run();
  }
  if (other.dim() > 2 &&
      (is_one_trained_matrix(input) || (input.dim() > 1 && is_one_trained_matrix(other))))
    return folded_matmul(input, other, float_output, config);
  const auto [a, b, sizes] = matmul_operands(input, other);
  const at::Tensor product =
      PlainGemm{.a = a, .b = b, .float_output = float_output, .config = config}.run();
  const bool has_its_shape = input.dim() > 1 && product.dim() == std::ssize(sizes);
  return has_its_shape ? product : at::_unsafe_view_symint(product, sizes);
}

void matmul_into(const at::Tensor& out, const at::Tensor& input, const at::Tensor& other,
                 OptionalDType out_dtype, std::string_view config) {
  const auto [a, b, sizes] = matmul_operands(input, other);
  prepare_out(out, input, wants_float(input, out_dtype), sizes);
  // This is a view unless out's strides forbid it.
  const at::Tensor folded = out.reshape_symint(product_sizes(a, b));
  ops::gemm_into(folded, a, b, {}, {}, 1, 0, config);
  if (!folded.is_alias_of(out)) out.copy_(folded.view_symint(sizes));
}

at::Tensor addmm(const at::Tensor& input, const at::Tensor& mat1, const at::Tensor& mat2,
                 double beta, double alpha, OptionalDType out_dtype, std::string_view config) {
  const at::Tensor b = addmm_weight(mat1, mat2);
  const bool float_output = wants_float(mat1, out_dtype);
  const Addend addend("input", input, mat1, b, beta, float_output);
  return PlainGemm{.a = mat1,
                   .b = mat2,
                   .b_is_k_by_n = true,
                   .bias = addend.bias,
                   .source = addend.source,
                   .alpha = alpha,
                   .beta = beta,
                   .float_output = float_output,
                   .config = config}
      .run();
}

void addmm_into(const at::Tensor& out, const at::Tensor& input, const at::Tensor& mat1,
                const at::Tensor& mat2, double beta, double alpha, OptionalDType out_dtype,
                std::string_view config) {
  const at::Tensor b = addmm_weight(mat1, mat2);
  const bool float_output = wants_float(mat1, out_dtype);
  const Addend addend("input", input, mat1, b, beta, float_output);
  prepare_out(out, mat1, float_output, product_sizes(mat1, b));
  ops::gemm_into(out, mat1, b, addend.bias, addend.source, alpha, beta, config);
}

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  library.def(
      "linear(Tensor input, Tensor weight, Tensor? bias=None, ScalarType? out_dtype=None, "
      "str config='') -> Tensor");
  library.def(
      "matmul(Tensor input, Tensor other, ScalarType? out_dtype=None, str config='') -> Tensor");
  library.def(
      "addmm(Tensor input, Tensor mat1, Tensor mat2, float beta=1., float alpha=1., "
      "ScalarType? out_dtype=None, str config='') -> Tensor");
}

TORCH_LIBRARY_IMPL(torchlass, CompositeImplicitAutograd, library) {
  library.impl("linear", TORCH_FN(linear));
  library.impl("matmul", TORCH_FN(matmul));
  library.impl("addmm", TORCH_FN(addmm));
}

}  // namespace torchlass::binding
