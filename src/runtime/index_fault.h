#pragma once

#include <cstdint>
#include <mutex>

#include "runtime/host_device.h"

namespace kvtier::internal {

// How a kernel reports an index that is out of range: in pinned memory, with one 16-byte store, so
// that the fields agree whichever thread writes last.
struct alignas(16) IndexFault {
  int64_t value = 0;
  int32_t position = 0;
  int32_t list = 0;  // which of the call's lists, from 1; 0 while there is no fault
};

KVTIER_HOST_DEVICE void Report(const IndexFault& fault, IndexFault* to) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<int4*>(to) =
      make_int4(static_cast<int>(fault.value), static_cast<int>(fault.value >> 32), fault.position,
                fault.list);
#else
  static std::mutex mutex;  // kernels on different streams may share a record
  const std::lock_guard lock(mutex);
  *to = fault;
#endif
}

}  // namespace kvtier::internal
