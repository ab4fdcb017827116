#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace kvtier::internal {

// Refuses a pool of `bytes` that the machine or a cgroup above this process cannot hold. All
// `ranks` pools must fit in the total, so that the answer is the same whichever rank starts first,
// and this one must fit in what is available now. /proc and /sys are read under `root`.
absl::Status CheckMemoryBudget(int64_t bytes, int ranks, const std::string& root);

// Refuses `bytes` for `what` unless they are available now. It waits up to `patience` for memory
// that the machine has, but that is in use.
absl::Status AwaitMemory(absl::string_view what, int64_t bytes, absl::Duration patience);

}  // namespace kvtier::internal
