#pragma once

#ifdef __CUDACC__
#define TORCHLASS_HOST_DEVICE __host__ __device__ __forceinline__
#define TORCHLASS_DEVICE __device__ __forceinline__
#else
#define TORCHLASS_HOST_DEVICE inline
#endif

#ifdef __CUDA_ARCH__
#define TORCHLASS_UNROLL _Pragma("unroll")
#define TORCHLASS_NO_UNROLL _Pragma("unroll 1")
#else
#define TORCHLASS_UNROLL
#define TORCHLASS_NO_UNROLL
#endif
