#pragma once

#include <memory>

#include "kvtier/stores.h"
#include "storage/disk/file.h"

namespace kvtier::internal {

// A disk store that changes nothing, takes no lock, and follows what its writer does.
absl::StatusOr<std::shared_ptr<PageStore>> OpenReadOnlyStore(const DiskStoreOptions& options,
                                                             FileCalls calls);

}  // namespace kvtier::internal
