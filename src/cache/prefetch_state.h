#pragma once

#include <memory>

#include "cache/sequence_state.h"

namespace kvtier::internal {

// What a Prefetch points to. The cache's lock guards it.
class PrefetchState {
 public:
  // Needs the lock. `request` has its keys and has matched nothing.
  explicit PrefetchState(std::shared_ptr<SequenceState> request);
  // These three take the lock.
  ~PrefetchState();
  bool done() const;
  absl::StatusOr<Prefix> Take(absl::Duration timeout);

 private:
  const std::shared_ptr<CacheState> cache_;
  // Null once taken.
  std::shared_ptr<SequenceState> request_;
  // Null without a store.
  std::shared_ptr<Fetch> fetch_;
};

}  // namespace kvtier::internal
