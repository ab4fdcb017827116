#include "cache/cache_state.h"

#include <cassert>
#include <utility>

#include "absl/time/clock.h"
#include "core/access.h"
#include "core/status.h"
#include "runtime/pool_state.h"

namespace kvtier::internal {
namespace {

constexpr int64_t kMaxEvents = int64_t{1} << 24;

}  // namespace

absl::StatusOr<std::shared_ptr<CacheState>> CacheState::Create(const DevicePool& device_pool,
                                                               const HostPool& host_pool,
                                                               const KvCacheOptions& options) {
  KVTIER_RETURN_IF_ERROR(CheckRange("max_events", options.max_events, 0, kMaxEvents));
  KVTIER_RETURN_IF_ERROR(CheckRange("backup", static_cast<int>(options.backup), 0,
                                    static_cast<int>(BackupPolicy::kSelective)));
  if (options.storage.store && options.identity.model.empty()) {
    return InvalidArgument(
        "identity.model is empty; a cache with a store needs it, or models of one shape would get "
        "each other's pages");
  }
  if (!Access::Impl<Pool>(host_pool)->allocates) {
    return InvalidArgument(
        "host_pool is a server's; a KvCache keeps a host pool of its own, and reaches a server as "
        "the store kvtier:///PATH");
  }
  KVTIER_ASSIGN_OR_RETURN(const PageHasher hasher,
                          PageHasher::Create(options.identity, device_pool.geometry()));
  std::shared_ptr<CacheState> cache(new CacheState(options, hasher));
  KVTIER_ASSIGN_OR_RETURN(cache->link_, DeviceLink::Create(cache->mutex_, device_pool.device()));
  KVTIER_ASSIGN_OR_RETURN(
      cache->group_, GroupTiers::Create(cache->mutex_, *cache->link_, cache->feed_, device_pool,
                                        host_pool, options));
  return cache;
}

void CacheState::CountRequest(int64_t tokens, const Hit& hit) {
  ++requests_;
  input_tokens_ += tokens;
  hits_.device_tokens += hit.device_tokens;
  hits_.host_tokens += hit.host_tokens;
  hits_.storage_tokens += hit.storage_tokens;
}

absl::Status CacheState::SetWeightsVersion(const std::string& version) {
  const MutexLock lock(mutex_);
  if (version == identity_.weights_version) return absl::OkStatus();
  ModelIdentity identity = identity_;
  identity.weights_version = version;
  KVTIER_ASSIGN_OR_RETURN(version_.hasher,
                          PageHasher::Create(identity, group_->engine().device_pool().geometry()));
  identity_ = std::move(identity);
  ++version_.generation;
  group_->BeginGeneration();
  assert(version_.generation == group_->generation());
  return absl::OkStatus();
}

absl::Status CacheState::Drain(absl::Duration timeout) const {
  const absl::Time start = absl::Now();
  KVTIER_RETURN_IF_ERROR(group_->host_tier().Drain(timeout));
  return link_->monitor().Drain(timeout - (absl::Now() - start));
}

CacheStats CacheState::stats() const {
  CacheStats stats;
  stats.transfers = group_->engine().stats();
  stats.backup_latency = link_->monitor().latency(Direction::kBackup);
  stats.load_latency = link_->monitor().latency(Direction::kLoad);
  const MutexLock lock(mutex_);
  group_->Report(stats);
  stats.requests = requests_;
  stats.input_tokens = input_tokens_;
  stats.device.hit_tokens = hits_.device_tokens;
  stats.host.hit_tokens = hits_.host_tokens;
  stats.storage.hit_tokens = hits_.storage_tokens;
  return stats;
}

CacheEvents CacheState::TakeEvents() {
  const MutexLock lock(mutex_);
  group_->ReportExpired();
  return feed_.Take();
}

}  // namespace kvtier::internal
