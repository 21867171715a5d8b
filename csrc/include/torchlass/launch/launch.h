#pragma once

#include <cuda_runtime.h>

#include "torchlass/core/status.h"

namespace torchlass::gemm {

struct LaunchShape {
  int blocks, threads, shared_bytes = 0, cluster_size = 1;
  // Only for kernels that call arch::wait_for_previous_kernel, on sm_90 and later.
  bool start_early = false;
};

class LaunchConfig {
 public:
  LaunchConfig(const LaunchShape& shape, cudaStream_t stream)
      : config_{dim3(shape.blocks),
                dim3(shape.threads),
                size_t(shape.shared_bytes),
                stream,
                attributes_,
                0} {
    if (shape.cluster_size > 1) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {unsigned(shape.cluster_size), 1, 1};
    }
    if (shape.start_early) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attributes_[config_.numAttrs].id = id;
    return attributes_[config_.numAttrs++].val;
  }

  cudaLaunchAttribute attributes_[2];
  cudaLaunchConfig_t config_;
};

template <class Params>
void launch(void (*kernel)(Params), const Params& params, const LaunchShape& shape,
            cudaStream_t stream) {
  void* arguments[] = {const_cast<Params*>(&params)};
  check_cuda(cudaLaunchKernelExC(LaunchConfig(shape, stream).get(), reinterpret_cast<void*>(kernel),
                                 arguments),
             "a kernel launch");
}

// Allows the kernel its shared memory on the current device, and counts the clusters that fit
// there.
template <class Params>
int prepare(void (*kernel)(Params), int threads, int shared_bytes, int cluster_size) {
  check_cuda(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
      "reserving shared memory");
  int count = 0;
  if (cluster_size > 1) {
    const LaunchConfig config({cluster_size, threads, shared_bytes, cluster_size}, nullptr);
    check_cuda(cudaOccupancyMaxActiveClusters(&count, kernel, config.get()), "the occupancy query");
    return count;
  }
  int device = 0, sms = 0;
  check_cuda(cudaGetDevice(&device), "finding the device");
  check_cuda(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device), "counting SMs");
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, threads, shared_bytes),
             "the occupancy query");
  return count * sms;
}

}  // namespace torchlass::gemm
