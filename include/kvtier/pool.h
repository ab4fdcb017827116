#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvtier/device.h"
#include "kvtier/geometry.h"
#include "kvtier/types.h"

namespace kvtier {

namespace internal {
struct PoolState;
}

// An engine's own memory, lent to a pool.
struct BorrowedMemory {
  // One view for each of the geometry's planes, in its order. No two rows may overlap.
  std::vector<PlaneView> planes;
  int64_t pages = 0;
  // Optional. Kept until the pool and its transfers are gone, then dropped on any thread.
  std::shared_ptr<void> owner;
  // Never hand out page 0, so that padded batches can point at it.
  bool padding_page = false;
};

// What DevicePool and HostPool have in common: pages, views of them, and an allocator that reuses
// them in stream order. An engine with an allocator of its own may ignore this one. It refuses a
// stream that is being captured.
//
// Copies share the pool. Thread-safe. Dropping the last copy waits for the device, which CUDA
// forbids while any of its streams is being captured. A pool has fewer than 2^31 token slots.
class Pool {
 public:
  const Device& device() const;
  const KvGeometry& geometry() const;
  // All pages, a padding page included.
  int64_t pages() const;
  int64_t free_pages() const;
  // The memory that the pages take, padding between them included.
  int64_t bytes() const;

  // One view for each of the geometry's planes, valid while the pool lives. In a packed host pool
  // they say only where a plane's packed bytes start.
  absl::Span<const PlaneView> planes() const;
  // The first plane of `layer` with that role. FailedPrecondition for a packed host pool.
  absl::StatusOr<PlaneView> View(int layer, PlaneRole role) const;

  // Takes `count` pages, in runs as long as there are, and orders `stream` behind their last use.
  // Never blocks: ResourceExhausted if fewer are free. The ids depend only on the calls made.
  absl::StatusOr<std::vector<PageId>> Allocate(int64_t count, Stream stream) const;

  // Gives pages back at once. Their next owner waits for `last_use`: what a stream holds now, an
  // event or a transfer. If a page is not allocated, or is listed twice, none is freed.
  absl::Status Free(absl::Span<const PageId> pages, Stream last_use) const;
  absl::Status Free(absl::Span<const PageId> pages, const Event& last_use) const;

 protected:
  explicit Pool(std::shared_ptr<internal::PoolState> impl) : impl_(std::move(impl)) {}

 private:
  friend struct internal::Access;

  std::shared_ptr<internal::PoolState> impl_;
};

}  // namespace kvtier
