#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "core/pool_ledger.h"

// Refuses memory that cannot fit, before it is touched. /proc, /sys and /dev are under `root`.
namespace kvtier::internal {

// Memory that has passed the check. Other processes' checks count it while this lives, so keep it
// until the memory is filled, and one of several ranks' as long as the memory.
class MemoryGrant {
 public:
  explicit MemoryGrant(std::unique_ptr<PoolLedger> entry) : entry_(std::move(entry)) {}

  // How much has been touched so far. Thread-safe.
  void NoteFilled(int64_t bytes) const {
    if (entry_) entry_->NoteFilled(bytes);
  }

 private:
  std::unique_ptr<PoolLedger> entry_;  // may be null
};

// Under each of the process's limits, the pool must fit in what is available, less what others have
// been granted and have yet to fill. Under those that hold all `ranks`, all their pools must fit in
// the total, and those that are surely not there yet in what is available.
absl::StatusOr<MemoryGrant> GrantPoolMemory(int64_t bytes, int ranks, const std::string& root);

// The same for `what`, which has no ranks. It waits up to `patience` for memory that the machine
// has, but that is in use.
absl::StatusOr<MemoryGrant> AwaitMemory(absl::string_view what, int64_t bytes,
                                        absl::Duration patience);

}  // namespace kvtier::internal
