#pragma once

#include "torchlass/epilogue/source_ring.h"
#include "torchlass/epilogue/subtile.h"

namespace torchlass::epilogue {

// The staged epilogue's operands, and which of its paths they allow.
template <class Traits>
struct StagedParams {
  using Element = typename Traits::Element;
  using OutputOp = typename Traits::OutputOp;
  using Layout = typename Traits::Layout;

  // An unrolled epilogue is long, so it exists only for the inputs that a functor usually has. A
  // second source is never left out, and neither is the only input.
  static constexpr bool kUsualWithSources = OutputOp::kSources > 1 || OutputOp::kRowVectors == 0;

  Array<CUtensorMap, OutputOp::kOutputs> map;
  typename SourceRing<Traits>::Params source_ring;
  Array<typename Traits::GlobalStoreOutput::Params, OutputOp::kOutputs> destination;
  Array<typename Traits::GlobalLoadSource::Params, OutputOp::kSources> source;
  SubtileFunctor<Traits> functor;
  bool has_inputs = false, has_sources = false;
  bool by_tma = false, unrolled = false, sources_by_tma = false;

  StagedParams() = default;
  explicit StagedParams(const Arguments& args)
      : functor(args),
        has_inputs(args.has_inputs()),
        by_tma(Traits::kUseTma && args.extent.col % Chunk::kElements == 0) {
    for (int i = 0; i < OutputOp::kOutputs; ++i) {
      destination[i] =
          typename Traits::GlobalStoreOutput::Params(args.view<Element>(args.outputs[i]));
      if (args.outputs[i]) by_tma &= destination[i].aligned;
    }
    for (int i = 0; by_tma && i < OutputOp::kOutputs; ++i) {
      if (!args.outputs[i]) continue;
      map[i] = tile::make_tensor_map<Layout>(args.view<Element>(args.outputs[i]), Layout::kRows);
    }
    for (int i = 0; i < OutputOp::kSources; ++i) {
      source[i] =
          typename Traits::GlobalLoadSource::Params(args.view<const Element>(args.sources[i]));
      has_sources |= bool(args.sources[i]);
    }
    unrolled = by_tma && SourceRing<Traits>::can_load(args) &&
               (OutputOp::kCheap || has_sources == kUsualWithSources);
    sources_by_tma = unrolled && has_sources;
    if (sources_by_tma) source_ring = typename SourceRing<Traits>::Params(args);
  }
};

}  // namespace torchlass::epilogue
