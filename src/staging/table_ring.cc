#include "staging/table_ring.h"

#include <utility>

#include "core/arithmetic.h"
#include "core/status.h"

namespace kvtier::internal {

absl::StatusOr<TableRing> TableRing::Create(Backend& backend, int64_t bytes) {
  TableRing ring;
  ring.bytes_ = bytes;
  KVTIER_ASSIGN_OR_RETURN(ring.pinned_, backend.Allocate(MemoryKind::kPinned, bytes));
  KVTIER_ASSIGN_OR_RETURN(ring.device_, backend.Allocate(MemoryKind::kDevice, bytes));
  return ring;
}

absl::StatusOr<TableRing::Section> TableRing::Acquire(int64_t bytes) {
  KVTIER_RETURN_IF_ERROR(CheckRange("the tables' size", bytes, 1, bytes_ / 2));
  // No two sections share a cache line. The floor also bounds the number of events kept.
  constexpr int64_t kGranule = 2048;
  if (next_ % bytes_ + bytes > bytes_) next_ = RoundUp(next_, bytes_);
  acquired_end_ = next_ + RoundUp(bytes, kGranule);
  while (!kept_.empty() && acquired_end_ - kept_.front().begin > bytes_) {
    KVTIER_RETURN_IF_ERROR(kept_.front().last_use->Synchronize());
    kept_.pop_front();
  }
  return Section{pinned_.get() + next_ % bytes_, device_.get() + next_ % bytes_};
}

void TableRing::KeepUntil(EventPtr last_use) {
  kept_.push_back({next_, std::move(last_use)});
  next_ = acquired_end_;
}

}  // namespace kvtier::internal
