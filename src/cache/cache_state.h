#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "cache/device_link.h"
#include "cache/group_tiers.h"
#include "cache/request.h"
#include "core/mutex.h"
#include "kvtier/kv_cache.h"
#include "tier/event_feed.h"

namespace kvtier::internal {

// What a KvCache and all its handles share, and the one lock that guards it, them and the tiers.
// The keys' generation is always that of the layer group.
class CacheState {
 public:
  static absl::StatusOr<std::shared_ptr<CacheState>> Create(const DevicePool& device_pool,
                                                            const HostPool& host_pool,
                                                            const KvCacheOptions& options);

  Mutex& mutex() const ABSL_LOCK_RETURNED(mutex_) { return mutex_; }
  DeviceLink& link() const { return *link_; }
  GroupTiers& group() const { return *group_; }
  int64_t page_size() const { return group_->engine().device_pool().geometry().page_size(); }

  const KeyVersion& key_version() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return version_; }
  void CountRequest(int64_t tokens, const Hit& hit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // As KvCache's.
  absl::Status SetWeightsVersion(const std::string& version) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Drain(absl::Duration timeout) const ABSL_LOCKS_EXCLUDED(mutex_);
  CacheStats stats() const ABSL_LOCKS_EXCLUDED(mutex_);
  CacheEvents TakeEvents() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  CacheState(const KvCacheOptions& options, const PageHasher& hasher)
      : identity_(options.identity), version_{hasher}, feed_(options.max_events) {}

  mutable Mutex mutex_;
  ModelIdentity identity_ ABSL_GUARDED_BY(mutex_);
  KeyVersion version_ ABSL_GUARDED_BY(mutex_);
  int64_t requests_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t input_tokens_ ABSL_GUARDED_BY(mutex_) = 0;
  Hit hits_ ABSL_GUARDED_BY(mutex_);
  // The tiers add to it, under the lock.
  EventFeed feed_;
  // Set by Create.
  std::unique_ptr<DeviceLink> link_;
  std::unique_ptr<GroupTiers> group_;
};

}  // namespace kvtier::internal
