#include "passes.h"
#include "torchlass/pass/codebook_decoder.h"
#include "torchlass/pass/quantizer.h"
#include "torchlass/pass/unpacker.h"
#include "torchlass/reference/quantization.h"

namespace torchlass::runtime {

void quantize(const pass::Quantization& work, std::optional<Stream> stream) {
  Coord squares{};
  for (const pass::QuantizedMatrix& matrix : std::span(work.matrices.items, work.count)) {
    if (!stream) reference::quantize(matrix, work);
    squares = {larger(squares.row, ceil_div(matrix.rows, kScaleBlock)),
               larger(squares.col, ceil_div(matrix.cols, kScaleBlock))};
  }
  const int64_t blocks = int64_t{squares.row} * squares.col * work.count;
  if (!stream || blocks == 0) return;
  require(has_hopper_kernels(stream->device), "FP8 needs a GPU of compute capability 9.0");
  require(blocks <= INT_MAX, "a quantised matrix may have fewer than 2**29 blocks");
  const pass::QuantizerParams params{work, Divisor(work.count), Divisor(squares.col)};
  const auto& [a, b, c] = work.matrices.items;
  const pass::KnownNorm& norm = work.norm;
  const pass::Rows normed{norm.statistics ? a.factor.data : nullptr, norm.type};
  with_common_type({a.pre, a.factor, b.factor, c.factor, norm.weight, norm.bias, normed},
                   [&]<class Element>(Element) {
                     launch_pass(pass::quantize<Element>, params, blocks, params.kThreads, *stream);
                   });
}

void unpack(DType dtype, const pass::Unpacked& work, std::optional<Stream> stream) {
  const int rows = work.words.batches * work.words.extent.row;
  const auto run = [&]<class Element>(Element) {
    if (stream)
      return launch_pass(pass::unpack<Element>, work, rows, pass::kUnpackerThreads, *stream);
    for (int row = 0; row < rows; ++row) {
      for (int chunk = 0; chunk < work.chunks_per_row(); ++chunk) work.write<Element>(row, chunk);
    }
  };
  dtype == DType::kFloat16 ? run(float16{}) : run(bfloat16{});
}

void decode_codebook(const pass::CodebookDecoding& work, std::optional<Stream> stream) {
  using Params = pass::CodebookDecoderParams;
  if (stream) {
    const int blocks = ceil_div<int64_t>(work.count, Params::kValuesPerBlock);
    return launch_pass(pass::decode_codebook, Params{work}, blocks, Params::kThreads, *stream);
  }
  for (int64_t at = 0; at < work.count; ++at)
    work.output.set_element(at, work.weight.value(work.weight.first + at));
}

}  // namespace torchlass::runtime
