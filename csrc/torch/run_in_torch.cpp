// torch writes the output itself if that rounds it only once. Otherwise it leaves fp32 sums, a
// block at a time, and the family's finisher runs the functor on them. For groups it has
// only bfloat16 sums.
#include "run_in_torch.h"

#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/amax.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/sum.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cmath>

#include "allocation.h"

namespace torchlass::binding {
namespace {

// The limit on one block's sums. A smaller block would have too few tiles for a B200's SMs.
constexpr int64_t kMostBytesOfSums = 256'000'000;

// The length of equal parts, each of whole units and no longer than `most`.
int64_t even_part(int64_t length, int64_t most) {
  constexpr int64_t kUnit = pass::BlockSums::kUnit;
  if (length <= most) return length;
  return round_up(ceil_div(length, ceil_div(length, most / kUnit * kUnit)), kUnit);
}

// out = alpha * a @ b.mT + beta * out, for batches of matrices.
void multiply_into(at::Tensor out, at::Tensor a, at::Tensor b, float alpha, float beta) {
  const at::ScalarType dtype = out.scalar_type();
  // torch has wider outputs only on a GPU.
  if (out.is_cpu()) a = a.to(dtype), b = b.to(dtype);
  const bool widens = dtype != a.scalar_type();
  if (out.size(0) > 1) {
    widens ? at::baddbmm_out(out, out, a, b.mT(), dtype, beta, alpha)
           : at::baddbmm_out(out, out, a, b.mT(), beta, alpha);
    return;
  }
  out = out[0];
  widens ? at::addmm_out(out, out, a[0], b[0].t(), dtype, beta, alpha)
         : at::addmm_out(out, out, a[0], b[0].t(), beta, alpha);
}

class TorchGemm {
 public:
  TorchGemm(const GemmCall& call, const gemm::Arguments& args, const pass::Finisher& finisher)
      : call_(call), family_(*call.family), args_(args), io_(args.epilogue), finisher_(finisher) {}

  void run() const {
    if (args_.leading_depth) clear_unwanted_depth(args_.a), clear_unwanted_depth(args_.b);
    needs_finisher() ? multiply_and_finish() : multiply_into_output();
    if (args_.sums.destination) sum_operand();
  }

 private:
  // The lowered arguments have every fold and aligned copy, so the tensors are made from those.
  at::Tensor wrap(const void* data, at::IntArrayRef sizes, at::IntArrayRef strides,
                  at::ScalarType dtype) const {
    const at::Device device = call_.a.device();
    return at::for_blob(const_cast<void*>(data), sizes)
        .strides(strides)
        .options(at::device(device).dtype(dtype))
        .target_device(device)
        .make_tensor();
  }

  at::Tensor matrices(const auto& ref, int batches, Coord extent, at::ScalarType dtype) const {
    return wrap(ref.data, {batches, extent.row, extent.col},
                {ref.stride.batch, ref.stride.row, ref.stride.col}, dtype);
  }

  at::Tensor operand(bool is_b, int index) const {
    const TensorView<const void>& view = args_.operand(is_b, index).view;
    return matrices(view.ref, view.batches, view.extent, call_.dtype());
  }

  at::ScalarType output_dtype() const {
    return family_.outputs[0].resolve(call_.dtype(), call_.float_output);
  }

  // torch sums all of K, and what lies past the count may be NaN.
  void clear_unwanted_depth(const gemm::Operand& operand) const {
    const TensorView<const void>& view = operand.view;
    runtime::zero_tail({view.extent.col, 1, view.ref.stride.col, args_.leading_depth,
                        static_cast<uint16_t*>(const_cast<void*>(view.ref.data))},
                       stream_if_on_cuda(call_.a));
  }

  bool needs_finisher() const {
    if (!finisher_.is_linear || !io_.outputs[0] || args_.groups) return true;
    const int bytes = c10::elementSize(output_dtype());
    const bool takes_bias = !io_.sources[0] && io_.batches == 1 && output_dtype() == call_.dtype();
    // cuBLAS has only slow kernels for rows that are not aligned.
    return (io_.row_vectors[0] && !takes_bias) || (args_.segments > 1 && bytes < 4) ||
           !io_.outputs[0].rows_aligned_to(16 / bytes, bytes);
  }

  void multiply_into_output() const {
    const at::Tensor out = matrices(io_.outputs[0], io_.batches, io_.extent, output_dtype());
    const float alpha = io_.scalars.alpha, beta = io_.scalars.beta;
    const TensorRef<const void> bias = io_.row_vectors[0], source = io_.sources[0];
    if (bias) {
      at::Tensor matrix = out[0];
      at::addmm_out(matrix, wrap(bias.data, {io_.extent.col}, {bias.stride.col}, call_.dtype()),
                    operand(false, 0)[0], operand(true, 0)[0].t(), 1, alpha);
    } else {
      if (source && source.data != io_.outputs[0].data)
        out.copy_(matrices(source, io_.batches, io_.extent, output_dtype()));
      multiply_into(out, operand(false, 0), operand(true, 0), alpha, source ? beta : 0);
    }
    for (int i = 1; i < args_.segments; ++i)
      multiply_into(out, operand(false, i), operand(true, i), alpha, 1);
  }

  void multiply_and_finish() const {
    const int64_t m = io_.extent.row, n = io_.extent.col;
    // torch takes all the groups of K at once.
    const int64_t together = args_.groups ? io_.batches : 1;
    const int64_t room = std::max<int64_t>(kMostBytesOfSums / (4 * family_.stacked * together),
                                           pass::BlockSums::kUnit * pass::BlockSums::kUnit);
    // A block that is near a square reads its operands least often.
    const int64_t cols = even_part(n, std::max<int64_t>(std::sqrt(room), room / m / 8 * 8));
    const int64_t pitch = round_up<int64_t>(cols, 8), rows = even_part(m, room / pitch);
    const int64_t batches = std::clamp<int64_t>(room / (rows * pitch), together, io_.batches);

    epilogue::Arguments io = io_;
    Array<at::Tensor, epilogue::kMaxReductions> parts;
    for (size_t i = 0; i < family_.reductions.size(); ++i) {
      if (!io.reductions[i]) continue;
      const bool of_columns = !family_.reductions[i].of_rows;
      const Coord extent = io.extent.transposed_if(of_columns);
      const int span = finisher_.reduction_span.transposed_if(of_columns).col;
      parts[i] = allocate(call_.a, {ceil_div(extent.col, span), extent.row}, at::kFloat);
      io.reductions[i] = parts[i].mutable_data_ptr<float>();
    }
    for (int64_t batch = 0; batch < io.batches; batch += batches) {
      for (int64_t row = 0; row < m; row += rows) {
        for (int64_t col = 0; col < n; col += cols) {
          finish_block(io, {.origin = {int(row), int(col)},
                            .extent = {int(std::min(rows, m - row)), int(std::min(cols, n - col))},
                            .first_batch = int(batch),
                            .batches = int(std::min(batches, io.batches - batch))});
        }
      }
    }
    for (size_t i = 0; i < family_.reductions.size(); ++i) {
      if (!io.reductions[i]) continue;
      at::Tensor result = wrap(io_.reductions[i], {parts[i].size(1)}, {1}, at::kFloat);
      family_.reductions[i].is_max ? at::amax_out(result, parts[i], {0})
                                   : at::sum_out(result, parts[i], at::IntArrayRef{0});
    }
  }

  void finish_block(const epilogue::Arguments& io, pass::BlockSums block) const {
    at::Tensor ends;
    if (args_.groups) {
      ends = ends_within(block);
      const int* const data = ends.const_data_ptr<int>();
      block.are_rounded = true;
      if (has_groups_of_rows()) {
        block.wanted_rows = data + args_.groups - 1;
      } else {
        block.depth_ends = data;
      }
    }
    Array<at::Tensor, 2> sums;
    for (int i = 0; i < family_.stacked; ++i) {
      sums[i] = args_.groups ? sums_of_groups(block, i, ends) : sums_in_fp32(block, i);
      block.products[i] = matrix_view(sums[i]).ref;
    }
    const auto stream = stream_if_on_cuda(call_.a);
    finisher_.run(io, block, stream ? std::optional(stream->handle) : std::nullopt);
  }

  // The rows of A, or of B, that a block needs.
  static at::Tensor rows_for(const pass::BlockSums& block, bool is_b, const at::Tensor& operand) {
    return operand.narrow(1, block.origin.transposed_if(is_b).row,
                          block.extent.transposed_if(is_b).row);
  }

  at::Tensor sums_in_fp32(const pass::BlockSums& block, int accumulator) const {
    const auto part = [&](bool is_b, int index) {
      return rows_for(block, is_b, operand(is_b, index))
          .narrow(0, block.first_batch, block.batches);
    };
    const auto [rows, cols] = block.extent;
    const at::Tensor sums =
        allocate(call_.a, {block.batches, rows, round_up(cols, 8)}, at::kFloat).narrow(2, 0, cols);
    for (int i = 0; i < args_.segments; ++i)
      multiply_into(sums, part(false, i), part(true, i * family_.stacked + accumulator), 1, i > 0);
    return sums;
  }

  bool has_groups_of_rows() const { return call_.b.dim() == 3; }

  // The kernels take any ends, but torch faults on those that fall or lie outside.
  at::Tensor ends_within(const pass::BlockSums& block) const {
    const at::Tensor rising = std::get<0>(call_.group_ends.cummax(0));
    if (!has_groups_of_rows()) return rising.clamp(0, args_.depth());
    const int first = block.origin.row;
    return rising.clamp(first, first + block.extent.row).sub(first);
  }

  at::Tensor sums_of_groups(const pass::BlockSums& block, int accumulator,
                            const at::Tensor& ends) const {
    at::Tensor sums;
    for (int i = 0; i < args_.segments; ++i) {
      const at::Tensor a =
          args_.a.picks ? picked_rows(block) : rows_for(block, false, operand(false, i))[0];
      const at::Tensor b = rows_for(block, true, operand(true, i * family_.stacked + accumulator));
      const at::Tensor product = at::_grouped_mm(a, (has_groups_of_rows() ? b : b[0]).mT(), ends);
      sums = i > 0 ? sums.add_(product) : product;
    }
    return sums;
  }

  // Past the last group a pick may be anything.
  at::Tensor picked_rows(const pass::BlockSums& block) const {
    const at::Tensor picks = call_.picks.narrow(0, block.origin.row, block.extent.row);
    return call_.a.index_select(0, picks.clamp(0, call_.a.size(0) - 1));
  }

  void sum_operand() const {
    const at::Tensor summed = operand(args_.sums.of_b, 0)[0];
    const at::ScalarType dtype = args_.sums.is_float ? at::kFloat : call_.dtype();
    at::Tensor result = wrap(args_.sums.destination, {summed.size(0)}, {1}, dtype);
    at::sum_out(result, summed, at::IntArrayRef{1}, false, dtype);
  }

  const GemmCall& call_;
  const Family& family_;
  const gemm::Arguments& args_;
  const epilogue::Arguments& io_;
  const pass::Finisher& finisher_;
};

}  // namespace

void run_in_torch(const GemmCall& call, const gemm::Arguments& args,
                  const pass::Finisher& finisher) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  TorchGemm(call, args, finisher).run();
}

}  // namespace torchlass::binding
