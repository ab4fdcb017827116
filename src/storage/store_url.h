#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <variant>

#include "absl/status/statusor.h"
#include "kvtier/stores.h"

namespace kvtier::internal {

struct ServerStoreOptions {
  std::string socket;
};

using StoreOptions = std::variant<DiskStoreOptions, ValkeyStoreOptions, ServerStoreOptions>;

// Opens nothing. A disk store's `bytes` is negative if the URL gives no size.
absl::StatusOr<StoreOptions> ParseStoreUrl(std::string_view url);

// Refuses a server, which a layer above this one opens.
absl::StatusOr<std::shared_ptr<PageStore>> OpenDiskOrValkey(StoreOptions options);

}  // namespace kvtier::internal
