#include "cache/group_tiers.h"

#include <algorithm>
#include <utility>

#include "core/access.h"
#include "core/latency.h"
#include "core/status.h"
#include "host_pool/host_layout.h"
#include "runtime/pool_state.h"

namespace kvtier::internal {
namespace {

PageAllocator& AllocatorOf(const Pool& pool) { return Access::Impl(pool)->allocator; }

absl::StatusOr<PageMemory> WholePagesOf(const HostPool& pool) {
  if (!HasWholePages(pool.layout())) {
    return InvalidArgument("the host pool's layout is ",
                           pool.layout() ? HostLayoutName(*pool.layout()) : "the engine's own",
                           "; a store needs page_major or packed");
  }
  const PlaneView& first = pool.planes().front();
  return PageMemory{first.base, first.page_stride, HostPageBytes(pool.layout(), pool.geometry())};
}

KeyOrigin KeysOf(const LayerGroup& spec) {
  return spec.kind == GroupKind::kFull ? KeyOrigin::kHasher : KeyOrigin::kAlone;
}

void AddTo(TierStats& sum, const TierStats& tier) {
  sum.pages += tier.pages;
  sum.free_pages += tier.free_pages;
  sum.evictable_pages += tier.evictable_pages;
  sum.cached_pages += tier.cached_pages;
  sum.evictions += tier.evictions;
}

void AddTo(StorageStats& sum, const StorageStats& storage) {
  sum.queued_pages += storage.queued_pages;
  sum.prefetch_pages += storage.prefetch_pages;
  sum.stored_pages += storage.stored_pages;
  sum.dropped_stores += storage.dropped_stores;
  sum.failed_stores += storage.failed_stores;
  sum.fetched_pages += storage.fetched_pages;
  sum.failed_fetches += storage.failed_fetches;
  AddLatencies(storage.store_latency, sum.store_latency);
  AddLatencies(storage.fetch_latency, sum.fetch_latency);
  sum.levels.resize(storage.levels.size());
  for (size_t i = 0; i < sum.levels.size(); ++i) {
    StoreLevelStats& total = sum.levels[i];
    const StoreLevelStats& level = storage.levels[i];
    total.name = level.name;
    if (total.last_error.empty() || level.failing) total.last_error = level.last_error;
    total.failing |= level.failing;
    total.queued_pages += level.queued_pages;
    total.unstored_pages += level.unstored_pages;
    total.errors += level.errors;
  }
}

}  // namespace

GroupTiers::GroupTiers(Mutex& mutex, DeviceLink& link, EventFeed& feed, int index,
                       const LayerGroup& spec, TransferEngine engine, EntryTable device_table,
                       std::unique_ptr<HostTier> host_tier, const KvCacheOptions& options)
    : mutex_(mutex),
      link_(link),
      index_(index),
      spec_(spec),
      engine_(std::move(engine)),
      has_store_(options.storage.store != nullptr),
      backup_policy_(options.backup),
      backs_up_once_(engine_.host_pool().pages() <= engine_.device_pool().pages()),
      device_(Tier::kDevice, std::move(device_table), AllocatorOf(engine_.device_pool()), &feed,
              KeysOf(spec), index),
      watches_(device_),
      host_tier_(std::move(host_tier)) {}

absl::StatusOr<std::unique_ptr<GroupTiers>> GroupTiers::Create(Mutex& mutex, DeviceLink& link,
                                                               EventFeed& feed, int index,
                                                               const LayerGroup& spec,
                                                               TransferEngine engine,
                                                               const KvCacheOptions& options) {
  const DevicePool& device_pool = engine.device_pool();
  const HostPool& host_pool = engine.host_pool();
  const int page_size = device_pool.geometry().page_size();
  KVTIER_ASSIGN_OR_RETURN(EntryTable device_table,
                          EntryTable::Create(device_pool.pages(), page_size, options.eviction));
  std::unique_ptr<JointEvictor> evictor;
  if (options.backup == BackupPolicy::kExclusive) {
    KVTIER_ASSIGN_OR_RETURN(evictor, JointEvictor::Create(device_pool.pages(), host_pool.pages(),
                                                          page_size, options.eviction));
  }
  JointEvictor* const joint = evictor.get();
  KVTIER_ASSIGN_OR_RETURN(
      EntryTable host_table,
      EntryTable::Create(host_pool.pages(), page_size, options.eviction, std::move(evictor)));
  PageMemory memory;
  if (options.storage.store) {
    KVTIER_ASSIGN_OR_RETURN(memory, WholePagesOf(host_pool));
  }
  KVTIER_ASSIGN_OR_RETURN(
      std::unique_ptr<HostTier> host_tier,
      HostTier::Create(mutex, std::move(host_table), AllocatorOf(host_pool), &feed, memory,
                       options.storage, joint ? KeyOrigin::kAlone : KeysOf(spec), index));
  std::unique_ptr<GroupTiers> group(new GroupTiers(mutex, link, feed, index, spec,
                                                   std::move(engine), std::move(device_table),
                                                   std::move(host_tier), options));
  if (joint != nullptr) group->JoinTiers(*joint);
  return group;
}

void GroupTiers::JoinTiers(JointEvictor& joint) {
  const MutexLock lock(mutex_);
  joint_ = &joint;
  joint.Serve(host().table());
  device_.WatchInsertions([&joint, &table = device_.table()](absl::Span<const EntryId> added) {
    joint.OnDeviceInsertion(table, added);
  });
  device_.WatchRemovals(
      [&joint](absl::Span<const EntryId> removed) { joint.OnDeviceRemoval(removed); });
}

int64_t GroupTiers::LongestHit(int64_t limit, absl::FunctionRef<bool(int64_t page)> has) const {
  if (is_full()) {
    int64_t end = 0;
    while (end < limit && has(end)) ++end;
    return end;
  }
  for (int64_t page = limit - 1; page >= FirstPageOfHit(limit); --page) {
    if (!has(page)) limit = page;
  }
  return limit;
}

std::string GroupTiers::InGroup() const {
  return index_ == 0 ? "" : absl::StrCat(" in group ", index_);
}

absl::Status GroupTiers::CheckRoomToSuspend(int64_t pages) {
  const int64_t room = host_tier_->spares().Probe(pages);
  if (room >= pages) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("suspending needs ", pages, " host pages",
                                                   InGroup(), ", but ", room, " can be had"));
}

void GroupTiers::BeginGeneration() {
  device().BeginGeneration();
  host().BeginGeneration();
}

void GroupTiers::ClearHost() {
  host_tier_->spares().EmptyAllCopies();
  host().Clear();
}

void GroupTiers::ReportExpired() {
  device().ReportExpired();
  host().ReportExpired();
}

void GroupTiers::CountDroppedBackups(int64_t pages) {
  mutex_.AssertHeld();
  dropped_backups_ += pages;
}

void GroupTiers::CountBackupWait() {
  mutex_.AssertHeld();
  ++backup_waits_;
}

void GroupTiers::Report(CacheStats& stats) {
  mutex_.AssertHeld();
  stats.groups.push_back({device_.stats(), host().stats(), dropped_backups_});
  AddTo(stats.device, stats.groups.back().device);
  AddTo(stats.host, stats.groups.back().host);
  AddTo(stats.storage, host_tier_->storage_stats());
  stats.dropped_backups += dropped_backups_;
  stats.backup_waits += backup_waits_;
}

}  // namespace kvtier::internal
