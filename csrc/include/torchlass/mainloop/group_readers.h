// Classes that read the scales of a thread's rows of a packed weight, a step ahead. A row past the
// edge gets another row's. For each step, `next` returns a function that takes a row and a slice,
// and gives the decoder of that slice's words.
#pragma once

#include "torchlass/arch/memory.h"
#include "torchlass/arch/thread.h"
#include "torchlass/warp/pair_decoder.h"

namespace torchlass::mainloop {

// A thread has two rows in each strip. A second strip may be a stacked weight's.
template <class Map, int kStacked, int kSliceDepth, int kSliceCount>
struct OwnRows {
  static constexpr int kCount = 2 * Map::kStrips, kParts = kStacked;
  static constexpr int kSlice = kSliceDepth, kSlices = kSliceCount, kStep = kSlices * kSlice;
  static TORCHLASS_HOST_DEVICE int part_of(int row) { return kStacked > 1 ? row / 2 : 0; }
  static TORCHLASS_HOST_DEVICE int distance_of(int row) {
    return row % 2 * 8 + (kStacked > 1 ? 0 : row / 2 * Map::kStripDelta);
  }
};

// Each lane of a quad reads one slice's scales and zero points. It gets the others' only with
// `kSharesGroups`.
template <class Rows, class Params, int kValueBits, bool kSharesGroups>
class AnyGroups {
 public:
  static constexpr int kBits = kValueBits;
  static constexpr bool kIsLean = false;
  static constexpr float kShortfall = 1;

  TORCHLASS_DEVICE AnyGroups(const Params& weight, int batch, int row, int step)
      : weight_(weight),
        k_(step * Rows::kStep + arch::lane_index() % Rows::kSlices * Rows::kSlice),
        shift_(row * kBits) {
    const unsigned inside = smaller(row, weight.extent - 1);
    of_scales_ = inside * stride(), of_words_ = inside / kRowsPerWord * stride();
    TORCHLASS_UNROLL
    for (int i = 0; i < Rows::kParts; ++i) parts_[i] = weight.packings[i].of_batch(batch);
    TORCHLASS_UNROLL
    for (uint32_t& word : words_) word = parts_[0].middle();
    request();
  }

  TORCHLASS_DEVICE auto next(const auto& decoder, bool) {
    Array<uint32_t, Rows::kCount> groups;
    TORCHLASS_UNROLL
    for (int i = 0; i < Rows::kCount; ++i)
      groups[i] = words_[i] >> (shift_ & 31) & ((1 << kBits) - 1) | scales_[i] << 16;
    k_ += Rows::kStep;
    request();
    return [groups, &decoder](int row, int slice) {
      const auto group =
          decoder.group(kSharesGroups ? __shfl_sync(~0u, groups[row], slice, 4) : groups[row]);
      return [group, &decoder](uint32_t first, uint32_t second, int in_quad) {
        return decoder.template decode<kBits>(first, second, in_quad, group);
      };
    };
  }

  static TORCHLASS_DEVICE bool was_exact(int) { return true; }

 private:
  static constexpr int kRowsPerWord = 32 / kBits;

  TORCHLASS_DEVICE int stride() const { return weight_.packings[0].scales.stride.row; }

  TORCHLASS_DEVICE void request() {
    const int group = smaller(k_, parts_[0].depth - 1) >> parts_[0].group_bits;
    TORCHLASS_UNROLL
    for (int i = 0; i < Rows::kCount; ++i) {
      const Packing& part = parts_[Rows::part_of(i)];
      const auto place = [&](int first, int rows_per_row, int last) {
        const int at = first + group + Rows::distance_of(i) / rows_per_row * stride();
        return Rows::distance_of(i) > 0 ? smaller(at, last) : at;
      };
      const auto* const scales = static_cast<const uint16_t*>(part.scales.data);
      arch::load_word_if(true, scales_[i], scales + place(of_scales_, 1, weight_.last_scale));
      arch::load_word_if(bool(part.zero_points), words_[i],
                         part.zero_points.data + place(of_words_, kRowsPerWord, weight_.last_word));
    }
  }

  const Params& weight_;
  Packing parts_[Rows::kParts];
  int k_, shift_, of_scales_, of_words_;
  uint32_t scales_[Rows::kCount]{}, words_[Rows::kCount];
};

// For the commonest weights: see warp::CentredPairs. A group is 128 values, or the whole row.
template <class Rows, class Params, int kValueBits>
class CentredGroups {
 public:
  static constexpr int kBits = kValueBits;
  static constexpr bool kIsLean = true;
  static constexpr float kShortfall = warp::CentredPairs<kBits>::kShortfall;

  static TORCHLASS_DEVICE bool suits(const Params& weight) {
    const Packing& first = weight.packings[0];
    return first.format != Packing::kE4m3 && 1 << first.group_bits >= kGroup &&
           !first.zero_points && !weight.packings[Rows::kParts - 1].zero_points;
  }

  TORCHLASS_DEVICE CentredGroups(const Params& weight, int batch, int row, int step)
      : has_groups_(1 << weight.packings[0].group_bits == kGroup), step_(step) {
    const int stride = weight.packings[0].scales.stride.row;
    TORCHLASS_UNROLL
    for (int i = 0; i < Rows::kParts; ++i)
      columns_[i] = weight.packings[i].scales.template as<const uint16_t>().pointer(batch, {}) +
                    has_groups_ * (step / kStepsInGroup);
    TORCHLASS_UNROLL
    for (int i = 0; i < kRowsPerPart; ++i)
      offsets_[i] = smaller(row + Rows::distance_of(i), weight.extent - 1) * stride;
    TORCHLASS_UNROLL
    for (int i = 0; i < Rows::kCount; ++i) least_[i] = rank_of(0);
    request(true);
  }

  TORCHLASS_DEVICE auto next(const auto&, bool has_next) {
    const auto scales = scales_;
    const bool ends_group = ++step_ % kStepsInGroup == 0;
    TORCHLASS_UNROLL
    for (int& offset : offsets_) offset += ends_group;
    request(has_next && has_groups_ && ends_group);
    TORCHLASS_UNROLL
    for (int i = 0; i < Rows::kCount; ++i) least_[i] = smaller(least_[i], rank_of(scales[i]));
    return [scales](int row, int) {
      return [pairs = warp::CentredPairs<kBits>(scales[row])](uint32_t first, uint32_t second,
                                                              int in_quad) {
        return pairs.decode(first, second, in_quad);
      };
    };
  }

  // Whether none of a row's scales was too small.
  TORCHLASS_DEVICE bool was_exact(int row) const {
    return least_[row] >= rank_of(warp::CentredPairs<kBits>::kLeastScale);
  }

 private:
  static constexpr int kRowsPerPart = Rows::kCount / Rows::kParts;
  // It is the same for every tile, so that a weight's sums have the same bits in each.
  static constexpr int kGroup = 128, kStepsInGroup = kGroup / Rows::kStep;

  // Orders scales by size, with zero last.
  static TORCHLASS_DEVICE uint32_t rank_of(uint32_t scale) { return (scale << 17) - 1; }

  TORCHLASS_DEVICE void request(bool wanted) {
    TORCHLASS_UNROLL
    for (int i = 0; i < Rows::kCount; ++i)
      arch::load_word_if(wanted, scales_[i],
                         columns_[Rows::part_of(i)] + offsets_[i % kRowsPerPart]);
  }

  bool has_groups_;
  unsigned step_;
  const uint16_t* columns_[Rows::kParts];
  int offsets_[kRowsPerPart];
  Array<uint32_t, Rows::kCount> scales_{}, least_;
};

}  // namespace torchlass::mainloop
