#pragma once

#include <cstdint>

#include "runtime/host_device.h"

namespace kvtier::internal {

// How a kernel reports an index that is out of range: in pinned memory, with one 16-byte store, so
// that the fields agree whichever thread writes last.
struct alignas(16) IndexFault {
  int64_t value = 0;
  int32_t position = 0;
  int32_t list = 0;  // which of the call's lists, from 1; 0 while there is no fault
};

// For a record that may be taken while kernels run. TakeFault returns it and clears it.
void ReportFromHost(const IndexFault& fault, IndexFault* record);
IndexFault TakeFault(IndexFault* record);

KVTIER_HOST_DEVICE void Report(const IndexFault& fault, IndexFault* to) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<int4*>(to) =
      make_int4(static_cast<int>(fault.value), static_cast<int>(fault.value >> 32), fault.position,
                fault.list);
#else
  ReportFromHost(fault, to);
#endif
}

}  // namespace kvtier::internal
