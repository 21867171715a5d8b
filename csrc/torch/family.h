// What the binding knows of each family of kernels. Python defines them all from its spec.
#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <string>
#include <vector>

#include "../runtime/runtime.h"

namespace torchlass::binding {

// A tensor's dtype, which may follow the call's.
struct TensorType {
  enum Rule { kOperand, kOutput, kFixed } rule;
  at::ScalarType fixed = at::ScalarType::Undefined;

  at::ScalarType resolve(at::ScalarType operand, bool float_output) const {
    return rule == kFixed ? fixed : rule == kOutput && float_output ? at::kFloat : operand;
  }
};

// See Python's Family.
struct Family {
  std::string name;
  std::optional<Major> major_a, major_b;
  std::vector<TensorType> row_vectors, column_vectors, sources, outputs;
  std::vector<runtime::Reduction> reductions;
  bool has_float_output;
  int stacked, segments_k, segments_n, segments_m;
  // Negative unless its operands are FP8.
  int scale_rows;
  bool is_packed;
};

void define_family(Family family);
const Family& find_family(std::string_view name);

inline constexpr std::string_view kCustomPrefix = "custom_";

}  // namespace torchlass::binding
