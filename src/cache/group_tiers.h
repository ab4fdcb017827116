#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "cache/device_link.h"
#include "cache/entry_watch.h"
#include "cache/shared_pages.h"
#include "core/mutex.h"
#include "index/joint_evictor.h"
#include "kvtier/kv_cache.h"
#include "tier/event_feed.h"
#include "tier/host_tier.h"
#include "tier/page_tier.h"

namespace kvtier::internal {

// A layer group's pools, and a tier for each. Its tiers are always of the same generation. In a
// full group every device entry's parent is on the device. In the others, the *tail* groups, a hit
// needs only its last pages, and entries stand alone. Under the exclusive policy so do all the
// host's.
//
// Create and the destructor are called without the cache's lock, and the const calls need none.
class GroupTiers {
 public:
  // The lock, the link, the feed and `spec` outlive it.
  static absl::StatusOr<std::unique_ptr<GroupTiers>> Create(Mutex& mutex, DeviceLink& link,
                                                            EventFeed& feed, int index,
                                                            const LayerGroup& spec,
                                                            TransferEngine engine,
                                                            const KvCacheOptions& options);

  int index() const { return index_; }
  const LayerGroup& spec() const { return spec_; }
  bool is_full() const { return spec_.kind == GroupKind::kFull; }
  // The first page that a hit of `pages` needs.
  int64_t FirstPageOfHit(int64_t pages) const {
    return spec_.FirstPage(pages * spec_.geometry.page_size());
  }
  // The longest hit of at most `limit` pages that needs only pages for which `has` holds.
  int64_t LongestHit(int64_t limit, absl::FunctionRef<bool(int64_t page)> has) const;
  // For messages: " in group 2", or nothing for the first.
  std::string InGroup() const;
  const TransferEngine& engine() const { return engine_; }
  DeviceLink& link() const { return link_; }
  HostTier& host_tier() const { return *host_tier_; }
  bool has_store() const { return has_store_; }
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
  // The host's evictor under the exclusive policy, and otherwise null.
  JointEvictor* joint() {
    mutex_.AssertHeld();
    return joint_;
  }
  SharedPages& shared_pages() {
    mutex_.AssertHeld();
    return shared_pages_;
  }
  EntryWatch::List& watches() {
    mutex_.AssertHeld();
    return watches_;
  }
  // The device's snapshots that are kept only in case their sequence ends before its next.
  absl::flat_hash_set<PageKey>& interim_snapshots() {
    mutex_.AssertHeld();
    return interim_snapshots_;
  }
  bool InMemory(const PageKey& key) {
    return device().FindPublished(key) != kNoEntry || host().FindPublished(key) != kNoEntry;
  }
  // The device's entry is marked as backed up, and no store has missed it since.
  bool HasGoneBefore(EntryId id) {
    return device()[id].has(EntryTable::Flag::kBackedUp) &&
           !host_tier_->writer().IsMissed(device()[id].key());
  }
  // ResourceExhausted unless the host can give so many pages.
  absl::Status CheckRoomToSuspend(int64_t pages);
  int64_t generation() { return device().table().generation(); }

  // As PageTier's, for both tiers.
  void BeginGeneration();
  void ReportExpired();
  // Running requests give up the host's copies of their pages first.
  void ClearHost();
  void CountDroppedBackups(int64_t pages);
  void CountBackupWait();
  // Adds what it knows to `stats`.
  void Report(CacheStats& stats);

 private:
  GroupTiers(Mutex& mutex, DeviceLink& link, EventFeed& feed, int index, const LayerGroup& spec,
             TransferEngine engine, EntryTable device_table, std::unique_ptr<HostTier> host_tier,
             const KvCacheOptions& options);

  void JoinTiers(JointEvictor& joint);

  Mutex& mutex_;
  DeviceLink& link_;
  const int index_;
  const LayerGroup& spec_;
  const TransferEngine engine_;
  const bool has_store_;
  const BackupPolicy backup_policy_;
  const bool backs_up_once_;
  PageTier device_ ABSL_GUARDED_BY(mutex_);
  SharedPages shared_pages_ ABSL_GUARDED_BY(mutex_);
  EntryWatch::List watches_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<PageKey> interim_snapshots_ ABSL_GUARDED_BY(mutex_);
  int64_t dropped_backups_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t backup_waits_ ABSL_GUARDED_BY(mutex_) = 0;
  JointEvictor* joint_ ABSL_GUARDED_BY(mutex_) = nullptr;
  // Last, so that its threads end before the rest is destroyed.
  const std::unique_ptr<HostTier> host_tier_;
};

}  // namespace kvtier::internal
