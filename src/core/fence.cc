#include "core/fence.h"

#include "absl/time/clock.h"
#include "core/status.h"

namespace kvtier::internal {

absl::Status FenceSet::Await(absl::Duration timeout) const {
  const absl::Time deadline = absl::Now() + timeout;
  for (const FencePtr& fence : fences_) {
    KVTIER_RETURN_IF_ERROR(fence->Await(deadline - absl::Now()));
  }
  return absl::OkStatus();
}

}  // namespace kvtier::internal
