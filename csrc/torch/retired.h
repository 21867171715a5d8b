// Families whose kernels are gone. Exported programs may still name them to gemm_fused.
#pragma once

#include "primitives.h"

namespace torchlass::binding {

inline bool is_retired_family(std::string_view name) {
  return name == "weighting" || name == "weighting_float" || name == "normed_gated";
}

// The family that has taken over this one's kernels, or else its own name.
inline std::string_view merged_into(std::string_view name) {
  constexpr std::string_view kAdapted = "adapted_";
  if (name.starts_with(kAdapted)) return name.substr(kAdapted.size());
  return name == "pair" ? "products" : name;
}

// Computes a retired one's results from other operators. torchlass/_stored/families.py defines it.
inline std::vector<at::Tensor> run_retired_family(std::string_view name, at::TensorList operands,
                                                  const c10::List<OptionalTensor>& row_vectors,
                                                  const c10::List<OptionalTensor>& column_vectors,
                                                  const c10::List<OptionalTensor>& sources,
                                                  std::string_view activation,
                                                  at::ArrayRef<double> scalars, int64_t outputs) {
  return Operator<run_retired_family>{"torchlass::retired_family"}(
      name, operands, row_vectors, column_vectors, sources, activation, scalars, outputs);
}

}  // namespace torchlass::binding
