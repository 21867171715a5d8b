#include "graph.h"

#include <c10/cuda/CUDAGuard.h>

#include <exception>
#include <map>

namespace torchlass::binding {
namespace {

// Not one of torch's, which another thread could be given too.
cudaStream_t capturing_stream(c10::DeviceIndex device) {
  static std::map<c10::DeviceIndex, cudaStream_t> streams;
  cudaStream_t& stream = streams[device];
  if (!stream) C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

}  // namespace

Graph::Graph(c10::DeviceIndex device, Pool pool, const std::function<void()>& launches)
    : device_(device), pool_(pool) {
  const c10::cuda::CUDAGuard on_device(device);
  const cudaStream_t stream = capturing_stream(device);
  const c10::cuda::CUDAStreamGuard on_stream(c10::cuda::getStreamFromExternal(stream, device));
  c10::cuda::CUDACachingAllocator::beginAllocateToPool(
      device, pool, [stream](cudaStream_t other) { return other == stream; });
  std::exception_ptr error;
  try {
    capture(launches);
  } catch (...) {
    error = std::current_exception();
  }
  c10::cuda::CUDACachingAllocator::endAllocateToPool(device, pool);
  if (!error) return;
  release();
  std::rethrow_exception(error);
}

void Graph::capture(const std::function<void()>& launches) {
  const cudaStream_t stream = capturing_stream(device_);
  // A stricter mode would forbid loading a kernel, and some calls of other threads.
  C10_CUDA_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  cudaGraph_t graph = nullptr;
  try {
    launches();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    // An error of the capture's would otherwise be blamed on the next launch.
    std::ignore = cudaGetLastError();
    throw;
  }
  C10_CUDA_CHECK(cudaStreamEndCapture(stream, &graph));
  const cudaError_t status = cudaGraphInstantiate(&executable_, graph);
  cudaGraphDestroy(graph);
  C10_CUDA_CHECK(status);
}

void Graph::replay() const {
  const c10::cuda::CUDAGuard on_device(device_);
  C10_CUDA_CHECK(cudaGraphLaunch(executable_, c10::cuda::getCurrentCUDAStream(device_)));
}

Graph::~Graph() {
  cudaGraphExecDestroy(executable_);
  release();
}

void Graph::release() {
  c10::cuda::CUDACachingAllocator::releasePool(device_, pool_);
  try {
    c10::cuda::CUDACachingAllocator::emptyCache(pool_);
  } catch (const c10::Error&) {
    // torch refuses while another pool is in use. It then frees this one when memory runs short.
  }
}

}  // namespace torchlass::binding
