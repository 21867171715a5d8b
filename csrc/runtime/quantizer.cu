#include <map>
#include <mutex>

#include "passes.h"
#include "torchlass/pass/codebook_decoder.h"
#include "torchlass/pass/quantizer.h"
#include "torchlass/pass/unpacker.h"
#include "torchlass/reference/quantization.h"

namespace torchlass::runtime {
namespace {

// Allows the kernel its shared memory, and counts the blocks that the device holds at once.
template <class Source>
int resident_blocks(int device) {
  static std::mutex mutex;
  static std::map<int, int> counts;
  const std::lock_guard lock(mutex);
  int& count = counts[device];
  if (count == 0) {
    const WholeDevice whole_device(device);
    count = gemm::prepare(pass::quantize<Source>, pass::kPatches,
                          sizeof(pass::QuantizerShared<Source>), 1);
  }
  return count;
}

// `inputs` are those that are not in FP8.
template <template <class> class Source>
void launch_quantizer(const auto& work, std::span<const Coord> extents,
                      std::initializer_list<pass::Rows> inputs, Stream stream) {
  const pass::Squares squares(extents);
  if (squares.count() == 0) return;
  require(has_hopper_kernels(stream.device), "FP8 needs a GPU of compute capability 9.0");
  bind_context(stream.device);
  with_common_type(inputs, [&]<class Element>(Element) {
    using Chosen = Source<Element>;
    const pass::QuantizerParams<Chosen> params{work, squares};
    const int count = squares.count(), resident = resident_blocks<Chosen>(stream.device);
    gemm::launch(pass::quantize<Chosen>, params,
                 {.blocks = params.kIsPersistent ? smaller(count, resident) : count,
                  .threads = pass::kPatches,
                  .shared_bytes = sizeof(pass::QuantizerShared<Chosen>),
                  .start_early = true},
                 stream.handle);
  });
}

void launch_quantizer(const pass::GivenMatrices& work, Stream stream) {
  const auto& [a, b, c] = work.inputs.items;
  const pass::KnownNorm& norm = work.norm;
  const pass::Rows normed{norm.statistics ? a.data : nullptr, norm.type};
  launch_quantizer<pass::GivenSource>(work, work.extents.items,
                                      {a, b, c, norm.weight, norm.bias, normed}, stream);
}

void launch_quantizer(const pass::HiddenLayer& work, Stream stream) {
  launch_quantizer<pass::HiddenSource>(work, {&work.extent, 1}, {work.pre, work.up}, stream);
}

void launch_quantizer(const pass::HiddenGradients& work, Stream stream) {
  launch_quantizer<pass::GradientSource>(work, {&work.extent, 1}, {work.gradient}, stream);
}

}  // namespace

void quantize(const pass::Quantization& work, std::optional<Stream> stream) {
  std::visit(
      [&](const auto& kind) {
        stream ? launch_quantizer(kind, *stream) : reference::quantize(kind);
      },
      work);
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
