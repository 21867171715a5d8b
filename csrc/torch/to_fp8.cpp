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

  // Of the matrix that starts at the block `at`.
  pass::Rounded lower(Coord at = {}) const {
    const int64_t stride = sums.size(1);
    const int64_t first = (at.row * stride / pass::kSummedRows + at.col) * kScaleBlock;
    return {plain.lower(at), transposed.lower(at.transposed_if(true)),
            sums.numel() ? sums.mutable_data_ptr<float>() + first : nullptr, stride};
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

// Its width is filled up to whole packs.
Coord extent_of(const at::Tensor& matrix) {
  return {checked_extent(rows_of(matrix).expect_int()),
          round_up(checked_extent(matrix.size(-1)), 8)};
}

// Lowers one launch's inputs, and keeps the copies that they need.
class QuantizerCall : public RowPass {
 public:
  explicit QuantizerCall(const at::Tensor& like) : RowPass(like), like_(like) {}

  pass::Rows in_packs(const at::Tensor& matrix) {
    if (!matrix.defined() || matrix.size(-1) % 8 == 0) return folded(matrix);
    return folded(padded_.emplace_back(at::constant_pad_nd(matrix, {0, -matrix.size(-1) & 7})));
  }

  pass::GivenMatrices given(at::TensorList matrices, const Joined& to, bool stacks) {
    pass::GivenMatrices work{};
    Coord at{};
    for (size_t i = 0; i < matrices.size(); ++i) {
      const auto [rows, cols] = work.extents[i] = extent_of(matrices[i]);
      work.inputs[i] = in_packs(matrices[i]), work.results[i] = to.lower(at);
      (stacks ? at.row : at.col) += ceil_div(stacks ? rows : cols, kScaleBlock);
    }
    return work;
  }

  void run(const pass::Quantization& work) const {
    runtime::quantize(work, stream_if_on_cuda(like_));
  }

 private:
  const at::Tensor& like_;
  std::vector<at::Tensor> padded_;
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
  for (const at::Tensor& matrix : matrices) check_kernel_dtype(matrix);
  if (!matrices[0].is_meta()) {
    QuantizerCall call(matrices[0]);
    call.run(call.given(matrices, joined, stacks));
  }
  return joined.tensors();
}

std::vector<at::Tensor> normed_to_fp8_kernel(const at::Tensor& input, const OptionalTensor& weight,
                                             const OptionalTensor& bias, double epsilon,
                                             double weight_offset, bool centers,
                                             at::ScalarType dtype, int64_t transposed) {
  const auto [_, statistics] =
      run_norm(input, weight, bias, {}, epsilon, weight_offset, centers, std::nullopt, true);
  const Joined normed = Joined::of(input, false, 1, transposed, false);
  if (!input.is_meta()) {
    QuantizerCall call(input);
    pass::GivenMatrices work = call.given(input, normed, false);
    work.norm = {static_cast<const pass::Statistics*>(statistics.const_data_ptr()),
                 call.folded(weight), call.folded(bias), float(weight_offset), type_of(dtype)};
    call.run(work);
  }
  std::vector<at::Tensor> results = normed.tensors();
  results.push_back(statistics);
  return results;
}

std::vector<at::Tensor> hidden_to_fp8_kernel(at::TensorList pre, std::string_view activation,
                                             bool keeps_pre) {
  check_count_of_pre(pre.size());
  check_like_input("up", pre.back(), pre[0]);
  check_beside(pre[0], "up", pre.back(), pre[0].sym_sizes());
  const epilogue::Activation function = parse_activation(activation);
  const Joined hidden = Joined::of(pre[0], false, 1, 0, false);
  std::vector<at::Tensor> results{hidden.plain.values, hidden.plain.scales};
  Kept keeps[2];
  for (size_t i = 0; keeps_pre && i < pre.size(); ++i) {
    keeps[i] = Kept::empty_for(pre[i]);
    results.insert(results.end(), {keeps[i].values, keeps[i].scales});
  }
  if (pre[0].is_meta()) return results;
  QuantizerCall call(pre[0]);
  call.run(pass::HiddenLayer{extent_of(pre[0]),
                             function,
                             call.in_packs(pre[0]),
                             pre.size() > 1 ? call.in_packs(pre[1]) : pass::Rows{},
                             {keeps[0].lower(), keeps[1].lower()},
                             hidden.plain.lower({})});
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
  const epilogue::Activation function = parse_activation(activation);
  const bool reads_grad = plain || transposed || sums;
  if (reads_grad) {
    TORCH_CHECK(is_given(grad) && grad->dim() > 0 && rows_of(*grad) == rows_of(like) &&
                    blocks_in(grad->sym_size(-1)) == blocks_in(like.sym_size(-1)),
                "torchlass: the gradient must have the hidden layer's shape");
    check_same_device("the gradient", *grad, like), check_kernel_dtype(*grad);
  }
  if (!like.is_meta() && (reads_grad || hidden)) {
    QuantizerCall call(like);
    // What is kept has whole blocks, so it may be wider than the gradient.
    const Coord extent = extent_of(reads_grad ? *grad : like);
    call.run(pass::HiddenGradients{
        extent, function, reads_grad ? call.in_packs(*grad) : pass::Rows{}, pre[0].lower(),
        up.lower(), gradients.lower(),
        pre.size() > 1 ? gradients.lower({0, ceil_div(extent.col, kScaleBlock)}) : pass::Rounded{},
        layer.transposed.lower({})});
  }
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
