#include <mutex>
#include <set>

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

// The widest input of the most rows, and what leaves room for a second block.
constexpr int kMostNormedBytes = 200 * 1024, kHalfNormedBytes = 104 * 1024;

// Shared memory gets this percentage, and the rest is L1. That is an attribute of a kernel, so each
// percentage has its own.
template <class Weights, int kPercent>
struct WithCarveOut : Weights {
  using Weights::Weights;
};

// Setting attributes takes host time, so it is done once for each device.
template <class Weights, int kPercent>
auto prepared_kernel(int device) {
  static std::mutex mutex;
  static std::set<int> prepared;
  const auto kernel = gemm::few_rows<WithCarveOut<Weights, kPercent>>;
  const std::lock_guard lock(mutex);
  if (!prepared.contains(device)) {
    const WholeDevice whole_device(device);
    for (const auto& [attribute, value] :
         {std::pair{cudaFuncAttributeMaxDynamicSharedMemorySize, kMostNormedBytes},
          std::pair{cudaFuncAttributePreferredSharedMemoryCarveout, kPercent}})
      check_cuda(cudaFuncSetAttribute(kernel, attribute, value), "reserving shared memory");
    prepared.insert(device);
  }
  return kernel;
}

template <class WeightStream>
void launch(const gemm::NormedLayers& args, Stream stream) {
  using Weights = gemm::NormedWeights<WeightStream>;
  bind_context(stream.device);
  const gemm::NormedParams params(args, WeightStream::kStep);
  const int bytes = WeightStream::kRingBytes + params.rows * params.row_stride * Chunk::kBytes,
            sms = device_attribute(cudaDevAttrMultiProcessorCount, stream.device);
  require(bytes <= kMostNormedBytes, "the input does not fit in shared memory");
  // Weights that have no ring come through L1.
  constexpr bool kHasRing = WeightStream::kRingBytes > 0;
  const auto kernel = bytes <= 36 * 1024
                          ? prepared_kernel<Weights, kHasRing ? 100 : 40>(stream.device)
                          : prepared_kernel<Weights, kHasRing ? 100 : 85>(stream.device);
  gemm::launch(kernel, params,
               {.blocks = smaller(params.units, sms * (bytes <= kHalfNormedBytes ? 2 : 1)),
                .threads = Weights::kThreads,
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
