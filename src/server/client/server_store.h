#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kvtier/page_store.h"

namespace kvtier::internal {

// The server on `socket` as a store, with its own stores behind it. Pages are copied to and from
// the pool of their size, which the first of them asks for. It fails if no server is there now.
absl::StatusOr<std::shared_ptr<PageStore>> OpenServerStore(const std::string& socket);

}  // namespace kvtier::internal
