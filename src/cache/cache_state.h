#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "cache/device_link.h"
#include "cache/group_tiers.h"
#include "cache/partings.h"
#include "cache/request.h"
#include "cache/running_prompts.h"
#include "core/backlog.h"
#include "core/mutex.h"
#include "kvtier/kv_cache.h"
#include "tier/event_feed.h"

namespace kvtier::internal {

// What a KvCache and all its handles share, and the one lock that guards it, them and the tiers.
// The keys' generation is always that of the layer groups.
//
// DeferredSteps' lock comes before this one. Those of PageAllocator and Backlog come last.
class CacheState {
 public:
  // Whether a group has, or can get, a page of some request.
  using HasPage = absl::FunctionRef<bool(GroupTiers& group, int64_t page)>;

  static absl::StatusOr<std::shared_ptr<CacheState>> Create(const ModelGeometry& model,
                                                            absl::Span<const GroupPools> pools,
                                                            const KvCacheOptions& options);
  ~CacheState();

  Mutex& mutex() const ABSL_LOCK_RETURNED(mutex_) { return mutex_; }
  DeviceLink& link() const { return *link_; }
  const ModelGeometry& model() const { return model_; }
  absl::Span<const GroupPools> pools() const { return pools_; }
  absl::Span<const std::unique_ptr<GroupTiers>> groups() const { return groups_; }
  int64_t page_size() const { return model_.page_size(); }
  bool has_tails() const { return !tails_.empty(); }
  bool Has(GroupKind kind) const;
  bool has_store() const { return has_store_; }
  // Fetches that go on in rounds, from the first to the last.
  Backlog& fetches() { return fetches_; }

  // The longest hit of at most `limit` pages that every tail group can serve. The second asks the
  // device and the host.
  int64_t FitToTails(int64_t limit, HasPage has) const;
  int64_t FitToTails(absl::Span<const PageKey> keys) const;
  // How many of `keys` a match would find in memory, and how many of those need no load.
  std::pair<int64_t, int64_t> Lookup(absl::Span<const PageKey> keys) const;
  // The tokens before a window count as what its first page does, if no full group has them.
  int64_t LeadingPages(const GroupTiers& group, int64_t hit, int64_t page) const;

  Partings& partings() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return partings_; }
  RunningPrompts& running() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return running_; }
  const KeyVersion& key_version() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return version_; }
  void CountRequest(int64_t tokens, const Hit& hit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // As KvCache's.
  absl::Status SetWeightsVersion(const std::string& version) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Drain(absl::Duration timeout) const ABSL_LOCKS_EXCLUDED(mutex_);
  CacheStats stats() const ABSL_LOCKS_EXCLUDED(mutex_);
  CacheEvents TakeEvents() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  CacheState(ModelGeometry model, absl::Span<const GroupPools> pools, const KvCacheOptions& options,
             const PageHasher& hasher);

  // A window's page or a snapshot is worth nothing once `full` has lost the same page.
  void DiscardTails(GroupTiers& full, const PageTier& tier, absl::Span<const EntryId> removed);

  const ModelGeometry model_;
  const std::vector<GroupPools> pools_;
  const bool has_store_;
  Backlog fetches_{"stores or fetches"};
  mutable Mutex mutex_;
  ModelIdentity identity_ ABSL_GUARDED_BY(mutex_);
  KeyVersion version_ ABSL_GUARDED_BY(mutex_);
  int64_t requests_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t input_tokens_ ABSL_GUARDED_BY(mutex_) = 0;
  Hit hits_ ABSL_GUARDED_BY(mutex_);
  Partings partings_ ABSL_GUARDED_BY(mutex_);
  RunningPrompts running_ ABSL_GUARDED_BY(mutex_);
  // The tiers add to it, under the lock.
  EventFeed feed_;
  // Set by Create.
  std::unique_ptr<DeviceLink> link_;
  std::vector<std::unique_ptr<GroupTiers>> groups_;
  std::vector<GroupTiers*> tails_;
};

}  // namespace kvtier::internal
