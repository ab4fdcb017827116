#pragma once

// Marks a function that both the CPU backend and the CUDA kernels call.
#ifdef __CUDACC__
#define KVTIER_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define KVTIER_HOST_DEVICE inline
#endif
