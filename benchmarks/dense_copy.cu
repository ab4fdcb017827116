#include <algorithm>

#include "dense_copy.h"

namespace kvtier::bench {
namespace {

template <bool kNarrow>
__device__ __forceinline__ void Store(std::byte* destination, uint32_t offset, uint4 value) {
  if constexpr (kNarrow) {
    constexpr uint32_t kOddBytes = 0x7531;
    *reinterpret_cast<uint2*>(destination + offset / 2) = {
        __byte_perm(value.x, value.y, kOddBytes), __byte_perm(value.z, value.w, kOddBytes)};
  } else {
    *reinterpret_cast<uint4*>(destination + offset) = value;
  }
}

template <bool kNarrow>
__global__ void DenseCopyKernel(DenseCopy copy) {
  const uint32_t row = blockIdx.x * blockDim.y + threadIdx.y;
  const uint32_t column = threadIdx.x * sizeof(uint4);
  if (row >= copy.rows) return;
  const bool both = column < copy.row_bytes[1];
  const uint32_t from = row * copy.source_stride + column;
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  const uint4 first = *reinterpret_cast<const uint4*>(copy.sources[0] + from);
  const uint4 second = both ? *reinterpret_cast<const uint4*>(copy.sources[1] + from) : uint4{};
  Store<kNarrow>(copy.destinations[0], row * copy.row_bytes[0] + column, first);
  if (both) Store<kNarrow>(copy.destinations[1], row * copy.row_bytes[1] + column, second);
}

}  // namespace

bool CanOverlapLaunches() {
  cudaFuncAttributes attributes;
  int driver = 0;
  return cudaFuncGetAttributes(&attributes, DenseCopyKernel<false>) == cudaSuccess &&
         attributes.ptxVersion >= 90 && cudaDriverGetVersion(&driver) == cudaSuccess &&
         driver >= 12030;
}

cudaError_t Launch(const DenseCopy& copy, bool overlap, cudaStream_t stream) {
  const int columns = copy.row_bytes[0] / sizeof(uint4);
  const int rows = std::max(256 / columns, 1);
  cudaLaunchAttribute overlapped = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlapped.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {.gridDim = dim3((copy.rows + rows - 1) / rows),
                                     .blockDim = dim3(columns, rows),
                                     .stream = stream,
                                     .attrs = &overlapped,
                                     .numAttrs = overlap ? 1u : 0u};
  return cudaLaunchKernelEx(&config, copy.narrow ? DenseCopyKernel<true> : DenseCopyKernel<false>,
                            copy);
}

}  // namespace kvtier::bench
