// Checks GEMM calls against their family, and runs them.
#include "checks.h"
#include "gemm_call.h"

namespace torchlass::binding {

void check(const GemmCall& call) {
  const at::Tensor& a = call.a;
  const Family& family = *call.family;
  if (!call.half_dtype) check_kernel_dtype(a);
  if (call.stacked_b.defined()) {
    if (!family.is_packed) check_like_input("a second operand", call.stacked_b, a);
    TORCH_CHECK(call.stacked_b.sym_sizes() == call.b.sym_sizes(),
                "torchlass: a second operand must have shape ", call.b.sym_sizes(), ", but has ",
                call.stacked_b.sym_sizes());
  }
  const auto check_each = [&](const char* name, const auto& tensors,
                              const std::vector<TensorType>& types, auto check_shape) {
    for (size_t i = 0; i < types.size(); ++i) {
      if (!tensors[i].defined()) continue;
      check_same_device(name, tensors[i], a);
      check_dtype(name, tensors[i], types[i].resolve(call.dtype(), call.float_output));
      check_shape(name, tensors[i]);
    }
  };
  check_each("a bias or row vector", call.row_vectors, family.row_vectors,
             [&](auto name, auto& vector) { check_length(name, vector, call.sizes.back()); });
  check_each("a column vector", call.column_vectors, family.column_vectors,
             [&](auto name, auto& vector) { check_length(name, vector, call.rows()); });
  check_each("a residual or other full tensor", call.sources, family.sources,
             [&](auto name, auto& source) { check_broadcasts(name, source, call.sizes); });
}

void execute(GemmCalls& calls) {
  for (const GemmCall& call : calls) check(call);
  if (calls[0].a.is_meta()) return;
  note_launch();
  for (auto call = calls.begin(); call != calls.end();) {
    if (call->rows() > 0 && call->sizes.back() > 0) {
      ++call;
      continue;
    }
    for (size_t i = 0; i < call->family->reductions.size(); ++i) {
      if (call->reductions[i].defined())
        call->reductions[i].fill_(call->family->reductions[i].is_max ? -INFINITY : 0);
    }
    call = calls.erase(call);
  }
  if (!calls.empty()) calls[0].a.is_cuda() ? run_on_cuda(calls) : run_on_cpu(calls);
}

}  // namespace torchlass::binding
