#include "staging/staging_ring.h"

#include "core/status.h"

namespace kvtier::internal {

absl::StatusOr<StagingRing> StagingRing::Create(Backend& backend, int stages, int64_t stage_bytes) {
  constexpr int64_t kAlignment = 256;
  StagingRing ring;
  ring.size_ = stages;
  ring.stage_bytes_ = stage_bytes / kAlignment * kAlignment;
  KVTIER_ASSIGN_OR_RETURN(ring.memory_,
                          backend.Allocate(MemoryKind::kDevice, ring.stage_bytes_ * stages));
  return ring;
}

}  // namespace kvtier::internal
