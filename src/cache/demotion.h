#pragma once

#include <cstdint>

#include "cache/group_tiers.h"

// What becomes of the pages that a device tier evicts. Both calls need the cache's lock.
namespace kvtier::internal {

// Backs up the entries that have just been evicted, if the backup policy does that.
void Demote(GroupTiers& group, absl::Span<const EntryId> victims);

// Under the exclusive policy, demotes pages before any step needs their room: until the device has
// its reserve, and the `wanted` pages that a request is about to take.
void DemoteAhead(GroupTiers& group, int64_t wanted = 0);

}  // namespace kvtier::internal
