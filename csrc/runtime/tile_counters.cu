// Kernels leave their counter at zero, so a static array needs no allocation and no memset, either
// of which would cost a launch and break the chain of dependent launches.
#include <map>
#include <mutex>
#include <tuple>

#include "tile_counters.h"
#include "torchlass/core/status.h"

namespace torchlass::runtime {
namespace {

constexpr size_t kCounters = 1 << 14;
__device__ unsigned counters[kCounters];

// A stream's id, or else a capture's id and the handle. Unlike handles, ids are never reused.
using Owner = std::tuple<bool, unsigned long long, cudaStream_t>;

Owner owner_of(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  unsigned long long id = 0;
  check_cuda(cudaStreamGetCaptureInfo(stream, &status, &id), "asking about graph capture");
  if (status != cudaStreamCaptureStatusNone) return {true, id, stream};
  check_cuda(cudaStreamGetId(stream, &id), "identifying the stream");
  return {false, id, nullptr};
}

struct DeviceCounters {
  unsigned* first = nullptr;
  std::map<Owner, size_t> slots;
};

}  // namespace

unsigned* tile_counter(Stream stream) {
  static std::mutex mutex;
  static std::map<int, DeviceCounters> devices;
  const Owner owner = owner_of(stream.handle);

  const std::lock_guard lock(mutex);
  auto& [first, slots] = devices[stream.device];
  if (!first) {
    check_cuda(cudaGetSymbolAddress(reinterpret_cast<void**>(&first), counters),
               "finding the tile counters");
  }
  if (slots.size() == kCounters && !slots.contains(owner)) return nullptr;
  return first + slots.try_emplace(owner, slots.size()).first->second;
}

}  // namespace torchlass::runtime
