#include "runtime/index_fault.h"

#include <atomic>

#include "core/mutex.h"

namespace kvtier::internal {
namespace {

// Stands in for a GPU's 16-byte store.
constinit Mutex record_mutex;

}  // namespace

void ReportFromHost(const IndexFault& fault, IndexFault* record) {
  const MutexLock lock(record_mutex);
  *record = fault;
}

IndexFault TakeFault(IndexFault* record) {
  const MutexLock lock(record_mutex);
  IndexFault fault;
  // A GPU may write between these reads. It then sets `list` again, and they are repeated.
  while (const int32_t list = std::atomic_ref(record->list).exchange(0)) {
    fault = {std::atomic_ref(record->value).load(), std::atomic_ref(record->position).load(), list};
  }
  return fault;
}

}  // namespace kvtier::internal
