#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"

namespace kvtier::internal {

// The memory behind a host pool that is a server's. It goes when the server does, and the next
// server's comes at the same addresses. Thread-safe.
class Tenancy {
 public:
  // The memory of one server.
  struct Term {
    // The id of the pool's first page.
    int64_t first_id = 0;
    int64_t pages = 0;
    // As Pinning's.
    std::vector<const std::byte*> registration_ends;
  };

  virtual ~Tenancy() = default;

  // The memory stays mapped and pinned until the result is dropped, which any thread may do and
  // which never waits. Unavailable between two servers.
  virtual absl::StatusOr<std::shared_ptr<const Term>> Enter() = 0;
  // The same, and meanwhile Enter goes on giving this term even if its server has gone.
  virtual absl::StatusOr<std::shared_ptr<const Term>> Prolong() = 0;
};

}  // namespace kvtier::internal
