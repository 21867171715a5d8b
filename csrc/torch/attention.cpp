// The primitive for decoding's attention. See pass::CachedAttention. It is not differentiable.
#include "rotation_call.h"

namespace torchlass::binding {
namespace {

// A cache is written in place, so an aligned copy cannot stand in for it.
void check_cache(const char* name, const at::Tensor& cache, const at::Tensor& key,
                 int64_t capacity) {
  check_beside(key, name, cache, {key.size(0), key.size(1), capacity, key.size(3)});
  TORCH_CHECK(is_dense_and_aligned(cache), "torchlass: ", name, " must be contiguous and aligned");
}

template <class Value>
Value* counts(const char* name, const at::Tensor& tensor, const at::Tensor& like, int64_t fewest) {
  check_same_device(name, tensor, like);
  check_dtype(name, tensor, c10::CppTypeToScalarType<Value>());
  TORCH_CHECK(tensor.is_contiguous() && tensor.numel() >= fewest, "torchlass: ", name,
              " must be contiguous, with at least ", fewest, " elements");
  return static_cast<Value*>(tensor.data_ptr());
}

// The heads are [batch, heads, 1, width], and the result is [batch, 1, heads, width].
at::Tensor attend_kernel(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const at::Tensor& keys, const at::Tensor& values, int64_t first_position,
                         const at::Tensor& position, const at::Tensor& mask,
                         const at::Tensor& starts, const at::Tensor& counters, int64_t window,
                         double scale, double softcap, const OptionalTensor& cos,
                         const OptionalTensor& sin, const OptionalTensor& query_weight,
                         const OptionalTensor& key_weight, double epsilon, double weight_offset,
                         bool interleaved, at::ScalarType dtype) {
  const at::Tensor cosines = or_undefined(cos), sines = or_undefined(sin);
  const RotationCall call{query,      key,     cosines,       sines,      query_weight,
                          key_weight, epsilon, weight_offset, interleaved};
  TORCH_CHECK(is_given(cos) ? is_given(sin) : !is_given(query_weight) && !is_given(key_weight),
              "torchlass: the heads' norms need angles, and cos needs sin");
  call.check();
  const int64_t batch = query.size(0), heads = query.size(1);
  TORCH_CHECK(
      batch > 0 && query.size(2) == 1 && heads % key.size(1) == 0 && batch * heads < 1 << 24,
      "torchlass: attention takes one token a row, and whole groups of queries, but got ",
      query.sizes(), " and ", key.sizes());
  check_beside(query, "the values", value, key.sym_sizes());
  const int capacity = checked_extent(keys.dim() == 4 ? keys.size(2) : 0);
  check_cache("the cached keys", keys, key, capacity),
      check_cache("the cached values", values, key, capacity);
  TORCH_CHECK(capacity > 0 && first_position >= 0 && window >= 0 && mask.dim() == 2 &&
                  mask.size(1) >= checked_extent(first_position + capacity),
              "torchlass: the cache needs a slot, and the mask a column for each");

  at::Tensor output = allocate(query, {batch, 1, heads, query.size(3)}, dtype);
  check_kernel_dtype(output);
  RowPass lowering(query);
  pass::CachedAttention args{.rotation = call.lower(lowering, {}, {}),
                             .value = lowering.strided(value),
                             .output = lowering.strided(output.squeeze(1)),
                             .keys = lowering.strided(keys),
                             .values = lowering.strided(values),
                             .capacity = capacity,
                             .first_position = int(first_position),
                             .position = counts<int>("the position", position, query, 1),
                             .mask = counts<bool>("the mask", mask, query, batch * mask.size(1)),
                             .mask_stride = mask.size(1),
                             .starts = counts<int>("the starts", starts, query, batch),
                             .window = checked_extent(window),
                             .scale = float(scale),
                             .softcap = float(softcap),
                             .counters = reinterpret_cast<unsigned*>(
                                 counts<int>("the counters", counters, query, batch * heads))};
  args.rotation.heads[0].input = lowering.strided(query);
  args.rotation.heads[1].input = lowering.strided(key);
  runtime::attend(args, lowering.scratch(), stream_if_on_cuda(query));
  return output;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchlass, library) {
  library.def(
      "attend(Tensor query, Tensor key, Tensor value, Tensor(a!) keys, Tensor(b!) values, "
      "int first_position, Tensor position, Tensor mask, Tensor starts, Tensor(c!) counters, "
      "int window, float scale, float softcap, Tensor? cos, Tensor? sin, Tensor? query_weight, "
      "Tensor? key_weight, float epsilon, float weight_offset, bool interleaved, ScalarType dtype) "
      "-> Tensor");
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA})
    library.impl("attend", torch::dispatch(key, TORCH_FN(attend_kernel)));
}

}  // namespace torchlass::binding
