#include "cache/cache_state.h"

#include <algorithm>
#include <cassert>
#include <utility>

#include "absl/time/clock.h"
#include "core/access.h"
#include "core/status.h"
#include "host_pool/host_layout.h"
#include "runtime/pool_state.h"
#include "storage/built_in_store.h"
#include "storage/stacked_store.h"
#include "transfer/shared_lanes.h"

namespace kvtier::internal {
namespace {

constexpr int64_t kMaxEvents = int64_t{1} << 24;

absl::Status CheckPools(const ModelGeometry& model, absl::Span<const GroupPools> pools) {
  if (pools.size() != model.groups().size()) {
    return InvalidArgument("there are pools for ", pools.size(), " groups; the model has ",
                           model.groups().size());
  }
  for (size_t i = 0; i < pools.size(); ++i) {
    const auto& [device, host] = pools[i];
    if (device.geometry() != model.groups()[i].geometry) {
      return InvalidArgument("pools[", i, "] is for ", device.geometry().ToString(),
                             "; its group has ", model.groups()[i].geometry.ToString());
    }
    if (Access::Impl(device.device()) != Access::Impl(pools[0].device.device())) {
      return InvalidArgument("pools[", i, "] is of another device than pools[0]");
    }
    if (!Access::Impl<Pool>(host)->allocates) {
      return InvalidArgument(
          "host_pool is a server's; a KvCache keeps a host pool of its own, and reaches a server "
          "as the store kvtier:///PATH");
    }
    for (size_t other = 0; other < i; ++other) {
      if (Access::Impl<Pool>(device) == Access::Impl<Pool>(pools[other].device) ||
          Access::Impl<Pool>(host) == Access::Impl<Pool>(pools[other].host)) {
        return InvalidArgument("pools[", i, "] repeats a pool of pools[", other,
                               "]; each group needs its own");
      }
    }
  }
  return absl::OkStatus();
}

// A quota that the largest host pool allows is all of a smaller one.
KvCacheOptions OptionsFor(const HostPool& host, absl::Span<const GroupPools> pools,
                          KvCacheOptions options) {
  int64_t& quota = options.storage.max_prefetch_pages;
  const auto allows = [&](const GroupPools& group) { return quota <= group.host.pages(); };
  if (std::ranges::any_of(pools, allows)) quota = std::min(quota, host.pages());
  return options;
}

absl::StatusOr<PageHasher> HasherFor(const ModelIdentity& identity, const ModelGeometry& model,
                                     absl::Span<const GroupPools> pools) {
  KVTIER_ASSIGN_OR_RETURN(PageHasher hasher, PageHasher::Create(identity, model));
  for (int group = 0; group < std::ssize(pools); ++group) {
    if (pools[group].host.layout() != HostLayout::kPacked) continue;
    KVTIER_ASSIGN_OR_RETURN(hasher, hasher.WithPackedPages(group));
  }
  return hasher;
}

void DescribePools(absl::Span<const GroupPools> pools, PageStore& store) {
  std::vector<BuiltInStore::Pool> sizes;
  for (const auto& [device, host] : pools) {
    sizes.push_back({HostPageBytes(host.layout(), host.geometry()), host.pages()});
  }
  for (PageStore* level : LevelsOf(store)) {
    if (auto* built_in = dynamic_cast<BuiltInStore*>(level)) built_in->ExpectPagesOf(sizes);
  }
}

}  // namespace

CacheState::CacheState(ModelGeometry model, absl::Span<const GroupPools> pools,
                       const KvCacheOptions& options, const PageHasher& hasher)
    : model_(std::move(model)),
      pools_(pools.begin(), pools.end()),
      has_store_(options.storage.store != nullptr),
      identity_(options.identity),
      version_{hasher},
      feed_(options.max_events) {}

absl::StatusOr<std::shared_ptr<CacheState>> CacheState::Create(const ModelGeometry& model,
                                                               absl::Span<const GroupPools> pools,
                                                               const KvCacheOptions& options) {
  KVTIER_RETURN_IF_ERROR(CheckRange("max_events", options.max_events, 0, kMaxEvents));
  KVTIER_RETURN_IF_ERROR(CheckRange("backup", static_cast<int>(options.backup), 0,
                                    static_cast<int>(BackupPolicy::kExclusive)));
  if (options.storage.store && options.identity.model.empty()) {
    return InvalidArgument(
        "identity.model is empty; a cache with a store needs it, or models of one shape would get "
        "each other's pages");
  }
  KVTIER_RETURN_IF_ERROR(CheckPools(model, pools));
  KVTIER_ASSIGN_OR_RETURN(const PageHasher hasher, HasherFor(options.identity, model, pools));
  std::shared_ptr<CacheState> cache(new CacheState(model, pools, options, hasher));
  KVTIER_ASSIGN_OR_RETURN(cache->link_,
                          DeviceLink::Create(cache->mutex_, pools[0].device.device()));
  std::vector<PoolPair> pairs;
  for (const auto& [device, host] : pools) pairs.emplace_back(device, host);
  KVTIER_ASSIGN_OR_RETURN(const std::vector<TransferEngine> engines,
                          CreateEngines(std::move(pairs), options.transfer));
  for (int i = 0; i < std::ssize(pools); ++i) {
    KVTIER_ASSIGN_OR_RETURN(
        std::unique_ptr<GroupTiers> group,
        GroupTiers::Create(cache->mutex_, *cache->link_, cache->feed_, i, cache->model_.groups()[i],
                           engines[i], OptionsFor(pools[i].host, pools, options)));
    if (!group->is_full()) cache->tails_.push_back(group.get());
    cache->groups_.push_back(std::move(group));
  }
  if (options.storage.store) DescribePools(pools, *options.storage.store);
  // A store may still have the full pages.
  if (!cache->has_tails() || cache->has_store()) return cache;
  const MutexLock lock(cache->mutex_);
  for (const auto& group : cache->groups_) {
    if (!group->is_full()) continue;
    for (PageTier* tier : {&group->device(), &group->host()}) {
      tier->WatchRemovals([self = cache.get(), full = group.get(), tier](auto removed) {
        self->DiscardTails(*full, *tier, removed);
      });
    }
  }
  return cache;
}

// The groups' queued stores share one more timeout.
CacheState::~CacheState() {
  const MutexLock lock(mutex_);
  for (const auto& group : groups_) {
    group->device().DropWatchers();
    group->host().DropWatchers();
    group->host_tier().Close();
  }
}

void CacheState::DiscardTails(GroupTiers& full, const PageTier& tier,
                              absl::Span<const EntryId> removed) {
  const std::vector<PageKey> keys = tier.KeysOf(removed);
  const std::vector<uint64_t> digests = EntryTable::DigestsOf(keys);
  for (GroupTiers* tail : tails_) {
    for (PageTier* own : {&tail->device(), &tail->host()}) {
      for (const int32_t i : own->table().FindFew(keys, digests).places) {
        if (!full.InMemory(keys[i])) own->Discard(keys[i]);
      }
    }
  }
}

bool CacheState::Has(GroupKind kind) const {
  return std::ranges::count(model_.groups(), kind, &LayerGroup::kind) > 0;
}

int64_t CacheState::FitToTails(int64_t limit, HasPage has) const {
  for (size_t i = 0, agreed = 0; agreed < tails_.size(); i = (i + 1) % tails_.size()) {
    GroupTiers& group = *tails_[i];
    const int64_t own = group.LongestHit(limit, [&](int64_t page) { return has(group, page); });
    agreed = own == limit ? agreed + 1 : 1;
    limit = own;
  }
  return limit;
}

int64_t CacheState::FitToTails(absl::Span<const PageKey> keys) const {
  return FitToTails(std::ssize(keys),
                    [&](GroupTiers& group, int64_t page) { return group.InMemory(keys[page]); });
}

std::pair<int64_t, int64_t> CacheState::Lookup(absl::Span<const PageKey> keys) const {
  int64_t on_device = std::ssize(keys);
  for (const auto& group : groups_) {
    if (!group->is_full()) continue;
    const int64_t own = group->device().CountRun(keys);
    on_device = std::min(on_device, own);
    keys = keys.first(own + group->host().CountRun(keys.subspan(own)));
  }
  keys = keys.first(FitToTails(keys));
  const int64_t hit = std::ssize(keys);
  for (GroupTiers* tail : tails_) {
    const int64_t first = tail->FirstPageOfHit(hit);
    const int64_t own = first + tail->device().CountRun(keys.subspan(first));
    on_device = std::min(on_device, LeadingPages(*tail, hit, own));
  }
  return {hit, std::min(hit, on_device)};
}

int64_t CacheState::LeadingPages(const GroupTiers& group, int64_t hit, int64_t page) const {
  return page < hit && page == group.FirstPageOfHit(hit) && !Has(GroupKind::kFull) ? 0 : page;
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
  KVTIER_ASSIGN_OR_RETURN(version_.hasher, HasherFor(identity, model_, pools_));
  identity_ = std::move(identity);
  ++version_.generation;
  for (const auto& group : groups_) {
    group->BeginGeneration();
    assert(version_.generation == group->generation());
  }
  return absl::OkStatus();
}

absl::Status CacheState::Drain(absl::Duration timeout) const {
  const absl::Time start = absl::Now();
  KVTIER_RETURN_IF_ERROR(fetches_.SoFar()->Await(timeout));
  for (const auto& group : groups_) {
    KVTIER_RETURN_IF_ERROR(group->host_tier().Drain(timeout - (absl::Now() - start)));
  }
  return link_->monitor().Drain(timeout - (absl::Now() - start));
}

CacheStats CacheState::stats() const {
  CacheStats stats;
  stats.transfers = groups_.front()->engine().stats();
  stats.backup_latency = link_->monitor().latency(Direction::kBackup);
  stats.load_latency = link_->monitor().latency(Direction::kLoad);
  const MutexLock lock(mutex_);
  for (const auto& group : groups_) group->Report(stats);
  stats.requests = requests_;
  stats.input_tokens = input_tokens_;
  stats.device.hit_tokens = hits_.device_tokens;
  stats.host.hit_tokens = hits_.host_tokens;
  stats.storage.hit_tokens = hits_.storage_tokens;
  for (GroupStats& group : stats.groups) {
    group.device.hit_tokens = hits_.device_tokens;
    group.host.hit_tokens = hits_.host_tokens;
  }
  return stats;
}

CacheEvents CacheState::TakeEvents() {
  const MutexLock lock(mutex_);
  for (const auto& group : groups_) group->ReportExpired();
  return feed_.Take();
}

}  // namespace kvtier::internal
