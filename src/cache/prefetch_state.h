#pragma once

#include <memory>
#include <optional>

#include "cache/live_request.h"
#include "cache/request_fetch.h"
#include "kvtier/sequence.h"

namespace kvtier::internal {

// What a Prefetch points to: a request that has not begun, and its fetch. Its calls take the
// cache's lock, and are as Prefetch's.
class PrefetchState {
 public:
  explicit PrefetchState(std::shared_ptr<LiveRequest> live);
  ~PrefetchState();
  PrefetchState(const PrefetchState&) = delete;
  PrefetchState& operator=(const PrefetchState&) = delete;

  bool done() const;
  absl::Status Await(absl::Duration timeout) const;
  void Expedite();
  absl::StatusOr<Prefix> Take(absl::Duration timeout);

 private:
  // Lets go of the lock meanwhile. False if it is not done in time.
  bool AwaitFetch(absl::Duration timeout) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Holds what memory has by now.
  absl::Status Match(LiveRequest& live) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Expedite(LiveRequest& live) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<CacheState> cache_;
  Mutex& mutex_;
  // Null once taken.
  std::shared_ptr<LiveRequest> live_ ABSL_GUARDED_BY(mutex_);
  std::optional<RequestFetch> fetch_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::internal
