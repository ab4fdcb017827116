#pragma once

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "cache/cache_state.h"

namespace kvtier::internal {

// As KvCache::Flush. Takes the lock, and lets go of it while it waits.
absl::Status Flush(CacheState& cache, absl::Duration timeout);

}  // namespace kvtier::internal
