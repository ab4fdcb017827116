#include "runtime/cuda/cache_kernels.h"

namespace kvtier::internal {
namespace {

constexpr int kLookupThreads = 256;

__global__ void __launch_bounds__(kLookupThreads)
    SlotLookupKernel(const __grid_constant__ SlotLookupArgs args) {
  const int64_t row = int64_t{blockIdx.x} * kLookupThreads + threadIdx.x;
  if (row < args.rows) args.slots[row] = SlotOfRow(args, static_cast<int32_t>(row));
}

}  // namespace

cudaError_t LoadSlotLookupKernel() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, SlotLookupKernel);
}

cudaError_t LaunchSlotLookup(const SlotLookupArgs& args, cudaStream_t stream) {
  void* parameters[] = {const_cast<SlotLookupArgs*>(&args)};
  return cudaLaunchKernel(reinterpret_cast<const void*>(SlotLookupKernel),
                          (args.rows - 1) / kLookupThreads + 1, kLookupThreads, parameters, 0,
                          stream);
}

}  // namespace kvtier::internal
