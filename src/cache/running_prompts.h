#pragma once

#include <cstdint>

#include "absl/container/flat_hash_set.h"
#include "cache/request.h"

namespace kvtier::internal {

// The sequences that are on the device or about to be, whose prompts a queued request may wait for.
// The cache's lock guards it.
class RunningPrompts {
 public:
  // Both may be repeated. A request is removed before it is destroyed.
  void Add(Request& request) { requests_.insert(&request); }
  void Remove(Request& request) { requests_.erase(&request); }

  // How many of `keys` will be cached once the prompts have been computed, or `cached` if that is
  // no more. The sequences that compute them get a resume point there.
  int64_t Await(absl::Span<const PageKey> keys, int64_t cached, int64_t generation);

 private:
  absl::flat_hash_set<Request*> requests_;
};

}  // namespace kvtier::internal
