#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"

namespace kvtier::internal {

// Zeroed, resident memory in huge pages, preferably on `numa_node` (-1 for any). Pinning such
// memory takes a tenth of the time of cudaHostAlloc. A forked child does not inherit it.
absl::StatusOr<std::shared_ptr<std::byte>> MapHostMemory(int64_t bytes, int numa_node);

}  // namespace kvtier::internal
