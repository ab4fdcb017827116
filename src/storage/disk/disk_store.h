#pragma once

#include <memory>

#include "kvtier/stores.h"
#include "storage/disk/file.h"

namespace kvtier::internal {

// OpenDiskStore on other system calls. What goes through io_uring bypasses them.
absl::StatusOr<std::shared_ptr<PageStore>> OpenDiskStoreWith(const DiskStoreOptions& options,
                                                             FileCalls calls);

}  // namespace kvtier::internal
