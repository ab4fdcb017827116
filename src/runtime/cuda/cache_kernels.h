#pragma once

#include <cuda_runtime_api.h>

#include "runtime/cache_kernels.h"

// All of these work on the current device.
namespace kvtier::internal {

// A kernel's first launch waits for every running stream, unless it has been loaded.
cudaError_t LoadSlotKernels();
cudaError_t LoadSlotLookupKernel();
cudaError_t LoadPageCopyKernel();

// With `overlap` the launch itself, but no access to memory, overlaps the end of the kernel before.
bool CanOverlapSlotKernels();
cudaError_t LaunchSlotKernel(const SlotArgs& args, bool overlap, cudaStream_t stream);
cudaError_t LaunchSlotLookup(const SlotLookupArgs& args, cudaStream_t stream);
cudaError_t LaunchPageCopy(const PageCopyArgs& args, cudaStream_t stream);

}  // namespace kvtier::internal
