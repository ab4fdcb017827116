#include "cache/group_tiers.h"

#include <utility>

#include "core/access.h"
#include "core/status.h"
#include "runtime/pool_state.h"

namespace kvtier::internal {
namespace {

PageAllocator& AllocatorOf(const Pool& pool) { return Access::Impl(pool)->allocator; }

absl::StatusOr<PageMemory> WholePagesOf(const HostPool& pool) {
  if (pool.layout() != HostLayout::kPageMajor) {
    return InvalidArgument("the host pool's layout is ",
                           pool.layout() ? HostLayoutName(*pool.layout()) : "the engine's own",
                           "; a store needs page_major");
  }
  const PlaneView& first = pool.planes().front();
  return PageMemory{first.base, first.page_stride, pool.geometry().page_bytes()};
}

}  // namespace

GroupTiers::GroupTiers(Mutex& mutex, DeviceLink& link, EventFeed& feed, TransferEngine engine,
                       EntryTable device_table, std::unique_ptr<HostTier> host_tier,
                       BackupPolicy policy)
    : mutex_(mutex),
      link_(link),
      engine_(std::move(engine)),
      backup_policy_(policy),
      backs_up_once_(engine_.host_pool().pages() <= engine_.device_pool().pages()),
      device_(Tier::kDevice, std::move(device_table), AllocatorOf(engine_.device_pool()), &feed),
      watches_(device_),
      host_tier_(std::move(host_tier)) {}

absl::StatusOr<std::unique_ptr<GroupTiers>> GroupTiers::Create(Mutex& mutex, DeviceLink& link,
                                                               EventFeed& feed,
                                                               const DevicePool& device_pool,
                                                               const HostPool& host_pool,
                                                               const KvCacheOptions& options) {
  const int page_size = device_pool.geometry().page_size();
  KVTIER_ASSIGN_OR_RETURN(EntryTable device_table,
                          EntryTable::Create(device_pool.pages(), page_size, options.eviction));
  KVTIER_ASSIGN_OR_RETURN(EntryTable host_table,
                          EntryTable::Create(host_pool.pages(), page_size, options.eviction));
  KVTIER_ASSIGN_OR_RETURN(TransferEngine engine,
                          TransferEngine::Create(device_pool, host_pool, options.transfer));
  PageMemory memory;
  if (options.storage.store) {
    KVTIER_ASSIGN_OR_RETURN(memory, WholePagesOf(host_pool));
  }
  KVTIER_ASSIGN_OR_RETURN(std::unique_ptr<HostTier> host_tier,
                          HostTier::Create(mutex, std::move(host_table), AllocatorOf(host_pool),
                                           &feed, memory, options.storage));
  return std::unique_ptr<GroupTiers>(new GroupTiers(mutex, link, feed, std::move(engine),
                                                    std::move(device_table), std::move(host_tier),
                                                    options.backup));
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

void GroupTiers::Report(CacheStats& stats) {
  mutex_.AssertHeld();
  stats.device = device_.stats();
  stats.host = host().stats();
  stats.storage = host_tier_->storage_stats();
  stats.dropped_backups = dropped_backups_;
}

}  // namespace kvtier::internal
