#include "passes.h"
#include "torchlass/gemm/normed.h"
#include "torchlass/reference/rows.h"

namespace torchlass::runtime {
namespace {

template <class Element>
reference::Row unpacked_row(const gemm::NormedLayer& layer, int row) {
  const Packing& packing = layer.packing;
  const auto* words = reinterpret_cast<const uint32_t*>(layer.weight.at(layer.weight.offset(row)));
  reference::Row values(packing.depth);
  for (int k = 0; k < packing.depth; ++k) {
    const uint32_t value = packing.field(words[k * packing.bits() / 32], k);
    values[k] = to_float(packing.decoder<Element>(0, {row, k})(value));
  }
  return values;
}

reference::Row weight_row(const gemm::NormedLayers& args, const gemm::NormedLayer& layer, int row) {
  if (!layer.packing.depth) return reference::read_row(layer.weight, args.depth, row);
  return args.input.type == pass::Type::kBFloat16 ? unpacked_row<bfloat16>(layer, row)
                                                  : unpacked_row<float16>(layer, row);
}

void run_on_host(const gemm::NormedLayers& args, int layers) {
  using reference::Row, reference::read_row;
  const Row factors = reference::factors_of(args.norm_weight, args.depth, args.weight_offset);
  for (int row = 0; row < args.rows; ++row) {
    const Row x = read_row(args.input, args.depth, row),
              normal = x * factors * (args.has_norm ? reference::inverse_rms(x, args.epsilon) : 1);
    for (int index = 0; index < layers; ++index) {
      for (int pair = 0; pair < args.layers[index].pairs; ++pair) {
        const auto product = [&](int half) {
          const auto [layer, col] = args.places(index, pair)[half];
          return Row(normal * weight_row(args, args.layers[layer], col)).sum();
        };
        args.finish(index, pair, row, product(0), product(1));
      }
    }
  }
}

template <class WeightStream>
void launch(const gemm::NormedLayers& args, Stream stream) {
  bind_context(stream.device);
  const auto kernel = gemm::few_rows<gemm::NormedWeights<WeightStream>>;
  const gemm::NormedParams params(args, WeightStream::kStep);
  // The widest input of the most rows, and what leaves room for a second block.
  constexpr int kMostBytes = 200 * 1024, kHalfBytes = 104 * 1024;
  const int bytes = WeightStream::kRingBytes + params.rows * params.row_stride * Chunk::kBytes,
            sms = device_attribute(cudaDevAttrMultiProcessorCount, stream.device);
  require(bytes <= kMostBytes, "the input does not fit in shared memory");
  // In percent. The rest is L1, through which packed weights come.
  const int shared = WeightStream::kRingBytes ? 100 : bytes <= 36 * 1024 ? 40 : 85;
  for (const auto& [attribute, value] :
       {std::pair{cudaFuncAttributeMaxDynamicSharedMemorySize, kMostBytes},
        std::pair{cudaFuncAttributePreferredSharedMemoryCarveout, shared}})
    check_cuda(cudaFuncSetAttribute(kernel, attribute, value), "reserving shared memory");
  const int blocks = smaller(params.units, sms * (bytes <= kHalfBytes ? 2 : 1));
  gemm::launch(kernel, params,
               {.blocks = blocks,
                .threads = gemm::NormedParams::kThreads,
                .shared_bytes = bytes,
                .start_early = has_dependent_launch(stream)},
               stream.handle);
}

template <class Element>
void launch_packed(const gemm::NormedLayers& args, Stream stream) {
  args.layers[0].packing.bits() == 4 ? launch<gemm::PackedStream<Element, 4>>(args, stream)
                                     : launch<gemm::PackedStream<Element, 8>>(args, stream);
}

}  // namespace

void run_normed_layers(const gemm::NormedLayers& args, std::optional<Stream> stream) {
  if (!stream) return run_on_host(args, args.is_gated ? 1 : args.count);
  if (!args.layers[0].packing.depth) return launch<gemm::WideStream>(args, *stream);
  args.input.type == pass::Type::kBFloat16 ? launch_packed<bfloat16>(args, *stream)
                                           : launch_packed<float16>(args, *stream);
}

}  // namespace torchlass::runtime
