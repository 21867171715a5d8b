#include <ATen/ops/constant_pad_nd.h>
#include <torch/library.h>

#include "activations.h"
#include "float8.h"
#include "row_pass.h"
#include "rows.h"

namespace torchlass::binding {
namespace {

c10::SymInt blocks_in(const c10::SymInt& size) { return (size + kScaleBlock - 1) / kScaleBlock; }

c10::SymInt rows_of(const at::Tensor& matrix) {
  return c10::multiply_integers(matrix.sym_sizes().slice(0, matrix.dim() - 1));
}

// One copy of a quantised matrix, of `down` by `across` blocks. The values have `sizes` before
// their last dimension.
struct Float8Tensors {
  at::Tensor values, scales;
  int64_t scale_rows;

  Float8Tensors(const at::Tensor& like, int64_t scale_rows, c10::SymDimVector sizes,
                const c10::SymInt& down, const c10::SymInt& across)
      : scale_rows(scale_rows) {
    TORCH_CHECK(scale_rows == 0 || scale_rows == 1 || scale_rows == kScaleBlock,
                "torchlass: a scale is for 1 row or 128, got ", scale_rows);
    const c10::SymInt count = scale_rows == 1 ? down * kScaleBlock : down;
    sizes.push_back(across * kScaleBlock);
    values = allocate(like, scale_rows ? sizes : c10::SymDimVector{0}, at::kFloat8_e4m3fn);
    scales = scale_rows ? allocate(like, {count, across}, {1, count}, at::kFloat)
                        : allocate(like, {0}, at::kFloat);
  }

  // From the block `at` on.
  pass::Float8Copy lower(Coord at) const {
    if (values.numel() == 0) return {};
    const int64_t stride = values.size(-1), first = int64_t{at.row} * kScaleBlock;
    return {static_cast<e4m3*>(values.mutable_data_ptr()) + first * stride + at.col * kScaleBlock,
            scales.mutable_data_ptr<float>() + at.col * scales.size(0) + first / scale_rows,
            stride,
            scales.size(0),
            checked_extent(values.numel() / stride - first),
            int(scale_rows)};
  }
};

// Both copies of matrices that are joined into one, and its columns' sums.
struct Joined {
  Float8Tensors plain, transposed;
  at::Tensor sums;

  static Joined of(at::TensorList matrices, bool stacks, int64_t plain, int64_t transposed,
                   bool sums) {
    TORCH_CHECK(!matrices.empty() && matrices.size() <= pass::kMaxQuantized,
                "torchlass: 1 to 3 matrices are quantised together, got ", matrices.size());
    const at::Tensor& first = matrices[0];
    c10::SymInt down = 0, across = 0;
    for (const at::Tensor& matrix : matrices) {
      check_same_device("a matrix", matrix, first);
      TORCH_CHECK(matrix.dim() > 0 && (stacks ? matrix.sym_size(-1) == first.sym_size(-1)
                                              : rows_of(matrix) == rows_of(first)),
                  "torchlass: matrices of shapes ", first.sym_sizes(), " and ", matrix.sym_sizes(),
                  " cannot be joined");
      down = (stacks ? down : 0) + blocks_in(rows_of(matrix));
      across = (stacks ? 0 : across) + blocks_in(matrix.sym_size(-1));
    }
    const c10::SymDimVector leading(first.sym_sizes().slice(0, first.dim() - 1));
    const c10::SymInt summed = sums ? down * (kScaleBlock / pass::kSummedRows) : 0;
    return {{first, plain, stacks ? c10::SymDimVector{down * kScaleBlock} : leading, down, across},
            {first, transposed, {across * kScaleBlock}, across, down},
            allocate(first, {summed, across * kScaleBlock}, at::kFloat)};
  }

  std::vector<at::Tensor> tensors() const {
    return {plain.values, plain.scales, transposed.values, transposed.scales, sums};
  }
};

// See pass::KeptMatrix.
struct Kept {
  at::Tensor values, scales;

  static c10::SymDimVector scale_sizes(const at::Tensor& matrix) {
    constexpr int kPerBlock = kScaleBlock / pass::kKeptBlock;
    return {blocks_in(rows_of(matrix)) * kPerBlock, blocks_in(matrix.sym_size(-1)) * kPerBlock};
  }

  static Kept empty_for(const at::Tensor& matrix) {
    c10::SymDimVector sizes(matrix.sym_sizes());
    sizes.back() = blocks_in(sizes.back()) * kScaleBlock;
    return {allocate(matrix, sizes, at::kFloat8_e4m3fn),
            allocate(matrix, scale_sizes(matrix), at::kFloat)};
  }

  pass::KeptMatrix lower() const {
    if (!values.defined()) return {};
    return {static_cast<e4m3*>(values.data_ptr()), scales.data_ptr<float>(), values.size(-1)};
  }
};

// See pass::QuantizedMatrix.
struct Formula {
  at::Tensor pre, factor;
  Kept kept_pre, kept_factor;
  bool takes_slope = false;
  Kept keeps[2];

  // What is kept has whole blocks, so it may be wider than the others.
  const at::Tensor& narrowest() const {
    return factor.defined() ? factor : pre.defined() ? pre : kept_pre.values;
  }
};

class QuantizerCall {
 public:
  QuantizerCall(const at::Tensor& like, std::string_view activation = "relu")
      : like_(like), work_{.activation = parse_activation(activation)} {
    if (!like.is_meta()) lowering_.emplace(like);
  }

  // Each formula gives one of the joined matrices.
  void add(c10::ArrayRef<Formula> formulas, const Joined& to, bool stacks) {
    if (!lowering_) return;
    Coord at{};
    for (const Formula& formula : formulas) {
      const at::Tensor& like = formula.narrowest();
      const int rows = checked_extent(rows_of(like).expect_int());
      const int cols = round_up(checked_extent(like.size(-1)), 8);
      const int64_t stride = to.sums.size(1);
      float* const sums = to.sums.numel() ? to.sums.mutable_data_ptr<float>() : nullptr;
      work_.matrices[work_.count++] = {
          rows,
          cols,
          rows_in_packs(formula.pre),
          rows_in_packs(formula.factor),
          formula.kept_pre.lower(),
          formula.kept_factor.lower(),
          formula.takes_slope,
          {formula.keeps[0].lower(), formula.keeps[1].lower()},
          to.plain.lower(at),
          to.transposed.lower(at.transposed_if(true)),
          sums ? sums + (at.row * stride / pass::kSummedRows + at.col) * kScaleBlock : nullptr,
          stride};
      (stacks ? at.row : at.col) += ceil_div(stacks ? rows : cols, kScaleBlock);
    }
  }

  void set_norm(const at::Tensor& statistics, const OptionalTensor& weight,
                const OptionalTensor& bias, float weight_offset, at::ScalarType dtype) {
    if (!lowering_) return;
    work_.norm = {static_cast<const pass::Statistics*>(statistics.const_data_ptr()),
                  lowering_->folded(weight), lowering_->folded(bias), weight_offset,
                  type_of(dtype)};
  }

  void run() const {
    if (lowering_) runtime::quantize(work_, stream_if_on_cuda(like_));
  }

 private:
  pass::Rows rows_in_packs(const at::Tensor& matrix) {
    if (!matrix.defined() || matrix.size(-1) % 8 == 0) return lowering_->folded(matrix);
    return lowering_->folded(
        padded_.emplace_back(at::constant_pad_nd(matrix, {0, -matrix.size(-1) & 7})));
  }

  const at::Tensor& like_;
  std::optional<RowPass> lowering_;
  std::vector<at::Tensor> padded_;
  pass::Quantization work_;
};

void check_count_of_pre(size_t count) {
  TORCH_CHECK(count == 1 || count == 2, "torchlass: a hidden layer has 1 or 2 inputs");
}

// Checks pairs of values and scales that `hidden_to_fp8` has made.
std::vector<Kept> kept_inputs(at::TensorList kept) {
  check_count_of_pre(kept.size() / 2);
  std::vector<Kept> inputs;
  for (size_t i = 0; i + 1 < kept.size(); i += 2) {
    const at::Tensor &values = kept[i], &scales = kept[i + 1];
    check_dtype("a kept input", values, at::kFloat8_e4m3fn);
    check_dtype("the scales", scales, at::kFloat);
    check_same_device("a kept input", values, kept[0]);
    TORCH_CHECK(values.dim() > 0 && values.sym_sizes() == kept[0].sym_sizes() &&
                    values.sym_size(-1) % kScaleBlock == 0,
                "torchlass: kept inputs must have one shape, of whole blocks");
    check_beside(values, "the scales", scales, Kept::scale_sizes(values));
    const bool is_aligned = values.is_meta() || uintptr_t(values.const_data_ptr()) % 8 == 0;
    inputs.push_back({(is_aligned ? values : values.clone()).contiguous(), scales.contiguous()});
  }
  return inputs;
}

}  // namespace

std::vector<at::Tensor> to_fp8_kernel(at::TensorList matrices, bool stacks, int64_t plain,
                                      int64_t transposed, bool sums) {
  const Joined joined = Joined::of(matrices, stacks, plain, transposed, sums);
  c10::SmallVector<Formula, pass::kMaxQuantized> formulas;
  for (const at::Tensor& matrix : matrices)
    check_kernel_dtype(matrix), formulas.push_back({.factor = matrix});
  QuantizerCall call(matrices[0]);
  call.add(formulas, joined, stacks);
  call.run();
  return joined.tensors();
}

std::vector<at::Tensor> normed_to_fp8_kernel(const at::Tensor& input, const OptionalTensor& weight,
                                             const OptionalTensor& bias, double epsilon,
                                             double weight_offset, bool centers,
                                             at::ScalarType dtype, int64_t transposed) {
  const auto [_, statistics] =
      run_norm(input, weight, bias, {}, epsilon, weight_offset, centers, std::nullopt, true);
  const Joined normed = Joined::of(input, false, 1, transposed, false);
  QuantizerCall call(input);
  call.add(Formula{.factor = input}, normed, false);
  call.set_norm(statistics, weight, bias, weight_offset, dtype);
  call.run();
  std::vector<at::Tensor> results = normed.tensors();
  results.push_back(statistics);
  return results;
}

std::vector<at::Tensor> hidden_to_fp8_kernel(at::TensorList pre, std::string_view activation,
                                             bool keeps_pre) {
  check_count_of_pre(pre.size());
  check_like_input("up", pre.back(), pre[0]);
  check_beside(pre[0], "up", pre.back(), pre[0].sym_sizes());
  Formula formula{pre[0], pre.size() > 1 ? pre[1] : at::Tensor()};
  const Joined hidden = Joined::of(pre[0], false, 1, 0, false);
  std::vector<at::Tensor> results{hidden.plain.values, hidden.plain.scales};
  for (size_t i = 0; keeps_pre && i < pre.size(); ++i) {
    const Kept& kept = formula.keeps[i] = Kept::empty_for(pre[i]);
    results.insert(results.end(), {kept.values, kept.scales});
  }
  QuantizerCall call(pre[0], activation);
  call.add(formula, hidden, false);
  call.run();
  return results;
}

std::vector<at::Tensor> hidden_gradients_to_fp8_kernel(const OptionalTensor& grad,
                                                       at::TensorList kept,
                                                       std::string_view activation, bool plain,
                                                       bool transposed, bool sums, bool hidden) {
  const std::vector<Kept> pre = kept_inputs(kept);
  const Kept up = pre.size() > 1 ? pre[1] : Kept{};
  const at::Tensor& like = kept[0];
  const Joined gradients =
      Joined::of(std::vector(pre.size(), like), false, plain, transposed, sums);
  const Joined layer = Joined::of(like, false, 0, hidden * kScaleBlock, false);
  QuantizerCall call(like, activation);
  if (plain || transposed || sums) {
    TORCH_CHECK(is_given(grad) && grad->dim() > 0 && rows_of(*grad) == rows_of(like) &&
                    blocks_in(grad->sym_size(-1)) == blocks_in(like.sym_size(-1)),
                "torchlass: the gradient must have the hidden layer's shape");
    check_same_device("the gradient", *grad, like), check_kernel_dtype(*grad);
    const Formula formulas[] = {{{}, *grad, pre[0], up, true}, {{}, *grad, pre[0]}};
    call.add({formulas, pre.size()}, gradients, false);
  }
  if (hidden) call.add(Formula{.kept_pre = pre[0], .kept_factor = up}, layer, false);
  call.run();
  std::vector<at::Tensor> results = gradients.tensors();
  results.insert(results.end(), {layer.transposed.values, layer.transposed.scales});
  return results;
}

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag, at::Tag::flexible_layout};
  library.def(
      "to_fp8(Tensor[] matrices, bool stacks, int plain, int transposed, bool sums) -> Tensor[]",
      tags);
  library.def(
      "normed_to_fp8(Tensor input, Tensor? weight, Tensor? bias, float epsilon, "
      "float weight_offset, bool centers, ScalarType dtype, int transposed) -> Tensor[]",
      tags);
  library.def("hidden_to_fp8(Tensor[] pre, str activation, bool keeps_pre=False) -> Tensor[]",
              tags);
  library.def(
      "hidden_gradients_to_fp8(Tensor? grad, Tensor[] kept, str activation, bool plain, "
      "bool transposed, bool sums, bool hidden) -> Tensor[]",
      tags);
  define_everywhere(library, "to_fp8", TORCH_FN(to_fp8_kernel));
  define_everywhere(library, "normed_to_fp8", TORCH_FN(normed_to_fp8_kernel));
  define_everywhere(library, "hidden_to_fp8", TORCH_FN(hidden_to_fp8_kernel));
  define_everywhere(library, "hidden_gradients_to_fp8", TORCH_FN(hidden_gradients_to_fp8_kernel));
}

}  // namespace torchlass::binding
