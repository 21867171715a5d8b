// Weighted sums of two rows, either of which may be picked by an index, with one rounding.
#pragma once

#include "torchlass/arch/thread.h"
#include "torchlass/pass/pack.h"

namespace torchlass::pass {

inline constexpr int kRowSumThreads = 128;

class RowTerms {
 public:
  TORCHLASS_HOST_DEVICE RowTerms(const RowSum& sum, int row) : sum_(sum) {
    TORCHLASS_UNROLL
    for (int i = 0; i < 2; ++i) {
      const RowTerm& term = sum.terms[i];
      const int64_t place = term.index ? term.index[row] : row;
      starts_[i] = term.matrix.offset(place);
      factors_[i] = term.factors ? term.factors[int64_t{row} * term.factor_stride] : 1;
      if (i == 0) output_start_ = sum.output.offset(place);
    }
  }

  TORCHLASS_HOST_DEVICE bool is_needed() const { return !sum_.terms[0].index || factors_[1] != 0; }

  TORCHLASS_DEVICE void add_packs(int first, int step) const {
    const Rows &a = sum_.terms[0].matrix, &b = sum_.terms[1].matrix;
    for (int col = first * kPackWidth; col < sum_.width; col += step * kPackWidth) {
      AnyPack of_a, of_b;
      of_a.load(a, starts_[0] + col), of_b.load(b, starts_[1] + col);
      Floats values = of_a.widen(a);
      const Floats others = of_b.widen(b);
      TORCHLASS_UNROLL
      for (int i = 0; i < kPackWidth; ++i) values[i] = combined(values[i], others[i]);
      AnyPack::write(sum_.output, output_start_ + col, values);
    }
  }

  TORCHLASS_HOST_DEVICE void add_elements(int first, int step) const {
    for (int col = first; col < sum_.width; col += step) {
      const auto element = [&](int i) { return sum_.terms[i].matrix.element(starts_[i] + col); };
      sum_.output.set_element(output_start_ + col, combined(element(0), element(1)));
    }
  }

 private:
  TORCHLASS_HOST_DEVICE float combined(float a, float b) const {
    // A row whose factor is zero may never have been written.
    return fmaf(factors_[0] == 0 ? 0 : a, factors_[0], b * factors_[1]);
  }

  const RowSum& sum_;
  int64_t starts_[2], output_start_;
  float factors_[2];
};

// A block has one row.
static __global__ void add_rows(const __grid_constant__ RowSum sum) {
  arch::admit_next_kernel();
  arch::wait_for_previous_kernel();
  const RowTerms terms(sum, blockIdx.x);
  if (!terms.is_needed()) return;
  sum.is_aligned ? terms.add_packs(threadIdx.x, kRowSumThreads)
                 : terms.add_elements(threadIdx.x, kRowSumThreads);
}

}  // namespace torchlass::pass
