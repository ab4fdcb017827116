#include "staging/staging_ring.h"

#include <utility>

#include "core/status.h"

namespace kvtier::internal {

absl::StatusOr<StagingRing> StagingRing::Create(Backend& backend, int64_t bytes, int stages,
                                                const std::string& name) {
  constexpr int64_t kAlignment = 256;
  StagingRing ring;
  ring.stage_bytes_ = bytes / stages / kAlignment * kAlignment;
  KVTIER_ASSIGN_OR_RETURN(ring.memory_,
                          backend.Allocate(MemoryKind::kDevice, ring.stage_bytes_ * stages));
  for (int i = 0; i < stages; ++i) {
    // High priority, because the link idles while a gather or scatter waits behind the model.
    KVTIER_ASSIGN_OR_RETURN(
        OwnedStream stream,
        backend.CreateStream(StreamPriority::kHigh, absl::StrCat(name, " lane ", i).c_str()));
    ring.stages_.push_back({ring.memory_.get() + i * ring.stage_bytes_, std::move(stream)});
  }
  return ring;
}

}  // namespace kvtier::internal
