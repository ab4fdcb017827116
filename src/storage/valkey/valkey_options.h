#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kvtier/stores.h"
#include "storage/valkey/valkey_connection.h"

namespace kvtier::internal {

// Where a store's servers are, and how to log in to them.
struct ValkeyAccess {
  std::vector<ServerAddress> seeds;
  Login login;
};

// Checks all the options, and reads the files that they name. It connects to nothing.
absl::StatusOr<ValkeyAccess> LoadAccess(const ValkeyStoreOptions& options);

// "redis://host:port", never with a password.
std::string StoreName(const ValkeyStoreOptions& options, const std::vector<ServerAddress>& seeds);

// The error for several seeds, of which one gave `answer` when asked for its cluster's map.
absl::Status NotOneCluster(const absl::Status& answer);

}  // namespace kvtier::internal
