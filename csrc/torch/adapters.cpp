#include "adapters.h"

#include "row_pass.h"

namespace torchlass::binding {
namespace {

int64_t slot_width(int64_t rank) { return round_up<int64_t>(rank, 8); }

int64_t fixed_size(const at::Tensor& tensor, int dim) {
  return tensor.sym_size(dim).guard_int(__FILE__, __LINE__);
}

void check_adapter_count(size_t count, size_t matrices, size_t scales) {
  TORCH_CHECK(
      count > 0 && 2 * count <= pass::Placements::kSize && matrices == 2 * count && scales == count,
      "torchlass: 1 to 3 adapters can be joined, each with two matrices and a scale");
}

// Some rows of a matrix.
struct Band {
  const at::Tensor& matrix;
  int64_t first, rows;
};

// Gathers the placements of one launch.
class Placer {
 public:
  explicit Placer(const at::Tensor& beside) : beside_(beside), guard_(beside.device()) {}

  void add(Band from, Band to, int64_t shift, double factor, bool adds) {
    check_same_device("an adapter", from.matrix, beside_);
    check_kernel_dtype(from.matrix);
    if (beside_.is_meta() || to.rows == 0 || to.matrix.size(1) == 0) return;
    const int cols = checked_extent(to.matrix.size(1));
    placements_[count_++] = {.from = rows_of(from),
                             .extent = {int(from.rows), checked_extent(from.matrix.size(1))},
                             .to = rows_of(to),
                             .count = checked_extent(to.rows * cols),
                             .cols = Divisor(cols),
                             .shift = int(shift),
                             .factor = float(factor),
                             .adds = adds};
  }

  void launch() const {
    if (count_ > 0) runtime::place_matrices(placements_, stream_if_on_cuda(beside_));
  }

 private:
  static pass::Rows rows_of(Band band) {
    const at::Tensor& matrix = band.matrix;
    pass::Rows rows{const_cast<void*>(matrix.const_data_ptr()),
                    type_of(matrix),
                    {matrix.stride(0), matrix.stride(1)}};
    rows.data = rows.at(rows.offset(band.first));
    return rows;
  }

  const at::Tensor& beside_;
  c10::DeviceGuard guard_;
  pass::Placements placements_{};
  int count_ = 0;
};

// Cuts out each adapter's gradients. The result has an entry for each of `joined` that is given.
std::vector<at::Tensor> cut_gradients(const std::vector<OptionalTensor>& joined,
                                      at::IntArrayRef ranks, at::ArrayRef<double> scales,
                                      at::ScalarType dtype, at::ArrayRef<OptionalTensor> totals) {
  check_adapter_count(ranks.size(), joined.size(), scales.size());
  const auto given = std::ranges::find_if(joined, is_given);
  if (given == joined.end()) return {};
  Placer placer(**given);
  std::vector<at::Tensor> results;
  int64_t slot = 0;
  for (size_t i = 0; i < joined.size(); ++i) {
    const bool is_up = i % 2;
    const int64_t rank = ranks[i / 2];
    if (is_given(joined[i])) {
      const at::Tensor& from = *joined[i];
      check_matrix("a joined gradient", from);
      TORCH_CHECK(rank >= 0 && slot + rank <= fixed_size(from, is_up), "torchlass: the ranks ",
                  ranks, " do not fit a gradient of shape ", from.sym_sizes());
      const int64_t rows = is_up ? fixed_size(from, 0) : rank;
      const int64_t cols = is_up ? rank : fixed_size(from, 1);
      const bool adds = i < totals.size() && is_given(totals[i]) && totals[i]->is_contiguous() &&
                        totals[i]->sizes() == at::IntArrayRef{rows, cols};
      const at::Tensor to = adds ? *totals[i] : allocate(from, {rows, cols}, dtype);
      results.push_back(adds ? at::Tensor() : to);
      placer.add({from, is_up ? 0 : slot, rows}, {to, 0, rows}, is_up ? -slot : 0,
                 is_up ? scales[i / 2] : 1, adds);
    }
    slot += is_up * slot_width(rank);
  }
  placer.launch();
  return results;
}

std::vector<at::Tensor> split_adapters_kernel(const c10::List<OptionalTensor>& joined,
                                              at::IntArrayRef ranks, at::ArrayRef<double> scales,
                                              at::ScalarType dtype) {
  return cut_gradients(joined.vec(), ranks, scales, dtype, {});
}

// A gradient that is added to its total has an undefined tensor in its place.
std::vector<at::Tensor> add_adapters_kernel(const c10::List<OptionalTensor>& joined,
                                            at::IntArrayRef ranks, at::ArrayRef<double> scales,
                                            at::ScalarType dtype,
                                            const c10::List<OptionalTensor>& totals) {
  return cut_gradients(joined.vec(), ranks, scales, dtype, totals.vec());
}

constexpr Operator<split_adapters_kernel> split_adapters{"torchlass::split_adapters"};
constexpr Operator<add_adapters_kernel> add_adapters{"torchlass::add_adapters"};

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag, at::Tag::flexible_layout};
  library.def(
      "join_adapters(Tensor[] downs, Tensor[] ups, float[] scales, ScalarType dtype) -> Tensor[]",
      tags);
  library.def(
      "split_adapters(Tensor?[] joined, int[] ranks, float[] scales, ScalarType dtype) -> Tensor[]",
      tags);
  library.def(
      "add_adapters(Tensor?[] joined, int[] ranks, float[] scales, ScalarType dtype, "
      "Tensor(a!)?[] totals) -> Tensor[]");
  define_everywhere(library, "add_adapters", TORCH_FN(add_adapters_kernel));
  define_everywhere(library, "join_adapters", TORCH_FN(join_adapters_kernel));
  define_everywhere(library, "split_adapters", TORCH_FN(split_adapters_kernel));
}

}  // namespace

std::vector<at::Tensor> join_adapters_kernel(at::TensorList downs, at::TensorList ups,
                                             at::ArrayRef<double> scales, at::ScalarType dtype) {
  check_adapter_count(downs.size(), downs.size() + ups.size(), scales.size());
  int64_t width = 0;
  for (size_t i = 0; i < downs.size(); ++i) {
    check_matrix("an adapter", downs[i]), check_matrix("an adapter", ups[i]);
    TORCH_CHECK(
        ups[i].sym_size(1) == downs[i].sym_size(0) && downs[i].sym_size(1) == downs[0].sym_size(1),
        "torchlass: adapters of one input must be [rank, ", downs[0].sym_size(1),
        "] and [outputs, rank], got ", downs[i].sym_sizes(), " and ", ups[i].sym_sizes());
    width += slot_width(fixed_size(downs[i], 0));
  }
  Placer placer(downs[0]);
  std::vector<at::Tensor> results{allocate(downs[0], {width, downs[0].sym_size(1)}, dtype)};
  check_kernel_dtype(results[0]);
  int64_t slot = 0;
  for (size_t i = 0; i < downs.size(); ++i) {
    const int64_t rank = fixed_size(downs[i], 0), rows = fixed_size(ups[i], 0);
    results.push_back(allocate(downs[0], {rows, width}, dtype));
    placer.add({downs[i], 0, rank}, {results[0], slot, slot_width(rank)}, 0, 1, false);
    placer.add({ups[i], 0, rows}, {results.back(), 0, rows}, slot, scales[i], false);
    slot += slot_width(rank);
  }
  placer.launch();
  return results;
}

std::vector<at::Tensor> adapter_gradients(const std::vector<OptionalTensor>& joined,
                                          const std::vector<int64_t>& ranks,
                                          const std::vector<double>& scales, at::ScalarType dtype,
                                          const std::vector<OptionalTensor>& totals) {
  std::vector<at::Tensor> results(joined.size());
  // With no tensor, the dispatcher could not tell the device.
  if (std::ranges::none_of(joined, is_given)) return results;
  const c10::List<OptionalTensor> sums(joined);
  const std::vector<at::Tensor> found =
      std::ranges::any_of(totals, is_given)
          ? add_adapters(sums, ranks, scales, dtype, c10::List<OptionalTensor>(totals))
          : split_adapters(sums, ranks, scales, dtype);
  for (size_t i = 0, next = 0; i < joined.size(); ++i) {
    if (is_given(joined[i])) results[i] = found[next++];
  }
  return results;
}

}  // namespace torchlass::binding
