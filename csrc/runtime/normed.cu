#include "passes.h"
#include "torchlass/gemm/normed.h"
#include "torchlass/reference/rows.h"

namespace torchlass::runtime {
namespace {

void run_on_host(const gemm::NormedLayers& args, int layers) {
  using reference::Row, reference::read_row;
  const Row factors = reference::factors_of(args.norm_weight, args.depth, args.weight_offset);
  for (int row = 0; row < args.rows; ++row) {
    const Row x = read_row(args.input, args.depth, row),
              normal = x * factors * reference::inverse_rms(x, args.epsilon);
    for (int index = 0; index < layers; ++index) {
      for (int pair = 0; pair < args.layers[index].pairs; ++pair) {
        const auto product = [&](int half) {
          const auto [layer, col] = args.place(index, pair, half);
          return Row(normal * read_row(layer.weight, args.depth, col)).sum();
        };
        args.finish(index, pair, row, product(0), product(1));
      }
    }
  }
}

}  // namespace

void run_normed_layers(const gemm::NormedLayers& args, std::optional<Stream> stream) {
  const int layers = args.is_gated ? 1 : args.count;
  if (!stream) return run_on_host(args, layers);
  // The widest input of the most rows, and what leaves room for a second block.
  constexpr int kMostBytes = 200 * 1024, kHalfBytes = 104 * 1024;
  bind_context(stream->device);
  for (const auto& [attribute, value] :
       {std::pair{cudaFuncAttributeMaxDynamicSharedMemorySize, kMostBytes},
        std::pair{cudaFuncAttributePreferredSharedMemoryCarveout, 100}})
    check_cuda(cudaFuncSetAttribute(gemm::normed_layers, attribute, value),
               "reserving shared memory");
  const gemm::NormedParams params(args);
  const int bytes = params.shared_bytes(),
            sms = device_attribute(cudaDevAttrMultiProcessorCount, stream->device);
  const int blocks = smaller(params.units, sms * (bytes <= kHalfBytes ? 2 : 1));
  gemm::launch(gemm::normed_layers, params,
               {.blocks = blocks,
                .threads = gemm::NormedParams::kThreads,
                .shared_bytes = bytes,
                .start_early = has_dependent_launch(*stream)},
               stream->handle);
}

}  // namespace torchlass::runtime
