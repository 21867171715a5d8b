// A CUDA graph, with the memory that its launches use.
//
// torch's own also captures the default generator, which makes other threads' random numbers raise
// meanwhile. This one leaves that alone, so it cannot hold a random operator.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <functional>

namespace torchlass::binding {

class Graph {
 public:
  using Pool = std::pair<c10::CaptureId_t, c10::CaptureId_t>;

  // Captures what `launches` queues on the current stream, and runs none of it. The pool must be a
  // new one. The caller must keep captures and destructions from overlapping.
  Graph(c10::DeviceIndex device, Pool pool, const std::function<void()>& launches);
  Graph(const Graph&) = delete;
  // No replay may still be running. The memory goes back to the device.
  ~Graph();

  // On the current stream.
  void replay() const;

 private:
  void capture(const std::function<void()>& launches);
  void release();

  c10::DeviceIndex device_;
  Pool pool_;
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace torchlass::binding
