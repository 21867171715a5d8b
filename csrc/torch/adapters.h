// The low-rank adapters of layers that share an input, as one adapter that has all their ranks.
//
// Each takes a slot of its rank rounded up to eight, so that TMA can read any of them.
#pragma once

#include "primitives.h"

namespace torchlass::binding {

// Returns the down matrices, stacked as one. Each up matrix follows, times its scale, and widened
// with zeros in the other adapters' slots.
std::vector<at::Tensor> join_adapters_kernel(at::TensorList downs, at::TensorList ups,
                                             at::ArrayRef<double> scales, at::ScalarType dtype);

inline constexpr Operator<join_adapters_kernel> join_adapters{"torchlass::join_adapters"};

// Each adapter's gradients, from those of what `join_adapters` returns. Both lists and the result
// have a down's and an up's for each adapter. A gradient is left out if `joined` has none for it,
// and is not returned if it could be added to its total.
std::vector<at::Tensor> adapter_gradients(const std::vector<OptionalTensor>& joined,
                                          const std::vector<int64_t>& ranks,
                                          const std::vector<double>& scales, at::ScalarType dtype,
                                          const std::vector<OptionalTensor>& totals);

}  // namespace torchlass::binding
