#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "cache/device_link.h"
#include "cache/entry_watch.h"
#include "cache/shared_pages.h"
#include "core/mutex.h"
#include "kvtier/kv_cache.h"
#include "tier/event_feed.h"
#include "tier/host_tier.h"
#include "tier/page_tier.h"

namespace kvtier::internal {

// The layers that share a page table: their pools, and a tier for each. Its tiers are always of the
// same generation, and every device entry's parent is on the device.
//
// Create and the destructor are called without the cache's lock, and the const calls need none.
class GroupTiers {
 public:
  // The lock, the link and the feed outlive it.
  static absl::StatusOr<std::unique_ptr<GroupTiers>> Create(Mutex& mutex, DeviceLink& link,
                                                            EventFeed& feed,
                                                            const DevicePool& device_pool,
                                                            const HostPool& host_pool,
                                                            const KvCacheOptions& options);

  const TransferEngine& engine() const { return engine_; }
  DeviceLink& link() const { return link_; }
  HostTier& host_tier() const { return *host_tier_; }
  BackupPolicy backup_policy() const { return backup_policy_; }
  // A host that is no larger than the device loses pages that the device still has. Sending those
  // again with each continuation would only push out others.
  bool backs_up_once() const { return backs_up_once_; }

  // The rest needs the lock.
  PageTier& host() { return host_tier_->pages(); }
  PageTier& device() {
    mutex_.AssertHeld();
    return device_;
  }
  SharedPages& shared_pages() {
    mutex_.AssertHeld();
    return shared_pages_;
  }
  EntryWatch::List& watches() {
    mutex_.AssertHeld();
    return watches_;
  }
  int64_t generation() { return device().table().generation(); }

  // As PageTier's, for both tiers.
  void BeginGeneration();
  void ReportExpired();
  // Running requests give up the host's copies of their pages first.
  void ClearHost();
  void CountDroppedBackups(int64_t pages);
  // Sets what it knows of `stats`.
  void Report(CacheStats& stats);

 private:
  GroupTiers(Mutex& mutex, DeviceLink& link, EventFeed& feed, TransferEngine engine,
             EntryTable device_table, std::unique_ptr<HostTier> host_tier, BackupPolicy policy);

  Mutex& mutex_;
  DeviceLink& link_;
  const TransferEngine engine_;
  const BackupPolicy backup_policy_;
  const bool backs_up_once_;
  PageTier device_ ABSL_GUARDED_BY(mutex_);
  SharedPages shared_pages_ ABSL_GUARDED_BY(mutex_);
  EntryWatch::List watches_ ABSL_GUARDED_BY(mutex_);
  int64_t dropped_backups_ ABSL_GUARDED_BY(mutex_) = 0;
  // Last, so that its threads end before the rest is destroyed.
  const std::unique_ptr<HostTier> host_tier_;
};

}  // namespace kvtier::internal
