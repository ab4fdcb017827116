#pragma once

#include "runtime/cache_kernels.h"

namespace kvtier::internal {

// These carry out `args` on the calling thread.
void RunSlotKernel(const SlotArgs& args);
void RunSlotLookup(const SlotLookupArgs& args);
void RunPageCopy(const PageCopyArgs& args);

}  // namespace kvtier::internal
