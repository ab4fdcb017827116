#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"

namespace kvtier::internal {

// Refuses a pool of `bytes` that the machine or a cgroup above this process cannot hold. All
// `ranks` pools must fit in the total, so that the answer is the same whichever rank starts first,
// and this one must fit in what is available now. /proc and /sys are read under `root`.
absl::Status CheckMemoryBudget(int64_t bytes, int ranks, const std::string& root);

}  // namespace kvtier::internal
