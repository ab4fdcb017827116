#pragma once

#include <string_view>
#include <variant>

#include "absl/status/statusor.h"
#include "kvtier/stores.h"

namespace kvtier::internal {

using StoreOptions = std::variant<DiskStoreOptions, ValkeyStoreOptions>;

// Opens nothing. A disk store's `bytes` is negative if the URL gives no size.
absl::StatusOr<StoreOptions> ParseStoreUrl(std::string_view url);

}  // namespace kvtier::internal
