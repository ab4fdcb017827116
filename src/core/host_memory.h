#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/arithmetic.h"
#include "core/memory_budget.h"
#include "kvtier/types.h"

namespace kvtier::internal {

inline constexpr int64_t kSystemPage = 4 * kKiB;
inline constexpr int64_t kHugePage = 2 * kMiB;

// From one page of a pool to the next. Pages are padded so that disks can read straight into them,
// unless that could waste more than a sixteenth.
inline int64_t PageStride(int64_t page_bytes) {
  return page_bytes >= 16 * kSystemPage ? RoundUp(page_bytes, kSystemPage) : page_bytes;
}

// Addresses that start on a huge page, with no memory behind them. Dropping the result unmaps
// whatever has been mapped there.
absl::StatusOr<std::shared_ptr<std::byte>> ReserveAddresses(int64_t bytes);

// Calls `fill(begin, end)` for pieces that make up 0 to `bytes`, on several cores, and keeps the
// grant up to date.
void FillInParallel(int64_t bytes, const MemoryGrant& grant,
                    absl::FunctionRef<void(int64_t, int64_t)> fill);

// Zeroed, resident memory in huge pages, preferably on `numa_node` (-1 for any). Pinning such
// memory takes a tenth of the time of cudaHostAlloc. A forked child does not inherit it.
absl::StatusOr<std::shared_ptr<std::byte>> MapHostMemory(int64_t bytes, int numa_node,
                                                         const MemoryGrant& grant);

}  // namespace kvtier::internal
