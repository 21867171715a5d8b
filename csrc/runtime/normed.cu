#include <mutex>
#include <set>

#include "passes.h"
#include "torchlass/gemm/normed.h"
#include "torchlass/gemm/normed_codebook.h"
#include "torchlass/gemm/normed_packed.h"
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

template <class Element>
reference::Row decoded_row(const pass::Codebook& weight, int depth, int64_t row) {
  reference::Row values(depth);
  for (int k = 0; k < depth; ++k)
    values[k] = to_float(Numeric<Element>::round(weight.value(weight.first + row * depth + k)));
  return values;
}

auto with_element(const gemm::NormedLayers& args, auto body) {
  return args.input.type == pass::Type::kBFloat16 ? body(bfloat16{}) : body(float16{});
}

reference::Row weight_row(const gemm::NormedLayers& args, const gemm::NormedLayer& layer, int row) {
  return with_element(args, [&]<class Element>(Element) {
    if (layer.codebook.codes) return decoded_row<Element>(layer.codebook, args.depth, row);
    if (layer.packing.depth) return unpacked_row<Element>(layer, row);
    return reference::read_row(layer.weight, args.depth, row);
  });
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

// Setting attributes takes host time, so it is done once for each device.
template <class Weights>
auto prepared_kernel(int device) {
  static std::mutex mutex;
  static std::set<int> prepared;
  const auto kernel = gemm::few_rows<Weights>;
  const std::lock_guard lock(mutex);
  if (!prepared.contains(device)) {
    const WholeDevice whole_device(device);
    const int most = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    for (const auto& [attribute, value] :
         {std::pair{cudaFuncAttributeMaxDynamicSharedMemorySize, most - Weights::kStaticBytes},
          std::pair{cudaFuncAttributePreferredSharedMemoryCarveout, 100}})
      check_cuda(cudaFuncSetAttribute(kernel, attribute, value), "reserving shared memory");
    prepared.insert(device);
  }
  return kernel;
}

template <class Format>
void launch(const gemm::NormedLayers& args, Stream stream) {
  using Weights = gemm::NormedWeights<Format>;
  using Ring = gemm::WeightStream<Format>;
  bind_context(stream.device);
  gemm::NormedParams params = Ring::params_of(args);
  const Card card = card_of(stream.device);
  // For the ring and the input, with that many blocks on an SM.
  const auto room = [&](int blocks) { return card.shared_bytes(blocks) - Weights::kStaticBytes; };
  const int input_bytes = params.rows * params.row_stride * Chunk::kBytes,
            stage_bytes = params.stage_size * Chunk::kBytes;
  params.stages = smaller((room(1) - input_bytes) / stage_bytes, int{Ring::kMaxStages});
  require(params.stages > 0, "the input does not fit in shared memory");
  const int bytes = params.stages * stage_bytes + input_bytes, per_sm = bytes <= room(2) ? 2 : 1;
  gemm::launch(prepared_kernel<Weights>(stream.device), params,
               {.blocks = smaller(params.units, card.sms * per_sm),
                .threads = Weights::kThreads,
                .shared_bytes = bytes,
                .start_early = has_dependent_launch(stream)},
               stream.handle);
}

}  // namespace

void run_normed_layers(const gemm::NormedLayers& args, std::optional<Stream> stream) {
  if (!stream) return run_on_host(args, args.is_gated ? 1 : args.count);
  with_element(args, [&]<class Element>(Element) {
    const gemm::NormedLayer& layer = args.layers[0];
    if (layer.codebook.codes) return launch<gemm::CodebookFormat<Element>>(args, *stream);
    if (!layer.packing.depth) return launch<gemm::WideFormat>(args, *stream);
    layer.packing.bits() == 4 ? launch<gemm::PackedFormat<Element, 4>>(args, *stream)
                              : launch<gemm::PackedFormat<Element, 8>>(args, *stream);
  });
}

}  // namespace torchlass::runtime
