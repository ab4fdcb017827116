#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kvtier/pool.h"

namespace kvtier {

struct DevicePoolOptions {
  // The size: set exactly one. `bytes` is rounded down to whole pages.
  int64_t bytes = 0;
  int64_t pages = 0;
  // Never hand out page 0, so that padded batches can point at it.
  bool padding_page = false;
};

// KV pages in device memory.
class DevicePool : public Pool {
 public:
  // Allocates memory, each plane an array of contiguous pages, and waits until it is zeroed.
  static absl::StatusOr<DevicePool> Create(const Device& device, const KvGeometry& geometry,
                                           const DevicePoolOptions& options);
  // Uses the engine's device memory as it is.
  static absl::StatusOr<DevicePool> Borrow(const Device& device, const KvGeometry& geometry,
                                           BorrowedMemory memory);

 private:
  explicit DevicePool(std::shared_ptr<internal::PoolState> impl) : Pool(std::move(impl)) {}
};

}  // namespace kvtier
