#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "core/page_allocator.h"
#include "kvtier/pool.h"
#include "runtime/backend.h"

namespace kvtier::internal {

// What a Pool handle points to. `memory` has passed CheckPoolMemory.
struct PoolState {
  PoolState(Device device, KvGeometry geometry, BorrowedMemory memory, int64_t bytes,
            bool allocates = true);
  // Waits for the device, so that no queued work outlives the memory.
  virtual ~PoolState();

  Backend& backend() const;
  // If so, `memory` has no rows that could be read.
  virtual bool packed() const { return false; }

  const Device device;
  const KvGeometry geometry;
  // A plane without token rows has its page cut in `page_size` equal parts by `token_stride`.
  const BorrowedMemory memory;
  const int64_t bytes;
  // Otherwise a server hands out the pages, and `allocator` has none.
  const bool allocates;
  PageAllocator allocator;
};

// The pages that a pool of `geometry` may have: at least one, with fewer than 2^31 slots.
absl::Status CheckPageCount(const KvGeometry& geometry, int64_t pages);
// Refuses views that are null, too few or too many, or whose rows overlap or overflow.
absl::Status CheckPoolMemory(const KvGeometry& geometry, const BorrowedMemory& memory);
// From a plane's first byte to the end of its last row.
AddressRange PlaneExtent(const KvGeometry& geometry, const BorrowedMemory& memory, int plane);

}  // namespace kvtier::internal
