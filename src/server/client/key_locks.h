#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/time/clock.h"
#include "core/mutex.h"
#include "kvtier/page_key.h"

namespace kvtier::internal {

// Lets calls that have a key in common take turns. Thread-safe.
class KeyLocks {
 public:
  // Takes all of `keys` at once, until the result is dropped. Null at the deadline.
  std::shared_ptr<void> Lock(const std::vector<PageKey>& keys, absl::Time deadline) {
    const MutexLock lock(mutex_);
    const auto are_free = [&] {
      return std::ranges::none_of(keys, [&](const PageKey& key) {
        mutex_.AssertHeld();
        return locked_.contains(key);
      });
    };
    if (!unlocked_.Await(mutex_, are_free, deadline - absl::Now())) return nullptr;
    locked_.insert(keys.begin(), keys.end());
    return {this, [keys](KeyLocks* self) { self->Unlock(keys); }};
  }

 private:
  void Unlock(const std::vector<PageKey>& keys) {
    const MutexLock lock(mutex_);
    for (const PageKey& key : keys) locked_.erase(key);
    unlocked_.NotifyAll();
  }

  Mutex mutex_;
  absl::flat_hash_set<PageKey> locked_ ABSL_GUARDED_BY(mutex_);
  Condition unlocked_;
};

}  // namespace kvtier::internal
