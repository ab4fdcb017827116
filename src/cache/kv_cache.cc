#include "kvtier/kv_cache.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "cache/cache_state.h"
#include "cache/prefetch_state.h"
#include "cache/sequence_state.h"
#include "cache/step_state.h"
#include "core/status.h"

namespace kvtier {
namespace {

using internal::Access;
using internal::CacheState;
using internal::CheckRange;
using internal::EntryTable;
using internal::InvalidArgument;
using internal::SequenceState;

constexpr int64_t kMaxEvents = int64_t{1} << 24;

// Derives the keys of `tokens` outside the lock, which hashing would hold for most of a request's
// time. Returns with the lock taken, and with keys of the current weights version.
absl::StatusOr<std::unique_lock<std::mutex>> HashThenLock(CacheState& cache,
                                                          absl::Span<const Token> tokens,
                                                          const RequestScope& scope,
                                                          std::vector<PageKey>& keys) {
  KVTIER_RETURN_IF_ERROR(
      CheckRange("the number of tokens", tokens.size(), 1, internal::kMaxTokens));
  std::unique_lock lock(cache.mutex);
  for (int64_t epoch = -1; epoch != cache.epoch;) {
    epoch = cache.epoch;
    const PageHasher hasher = cache.hasher;
    lock.unlock();
    KVTIER_ASSIGN_OR_RETURN(keys, hasher.Keys(tokens, scope));
    lock.lock();
  }
  KVTIER_RETURN_IF_ERROR(cache.monitor->status());
  return lock;
}

absl::StatusOr<Prefix> HoldPrefix(const std::shared_ptr<CacheState>& cache,
                                  absl::Span<const Token> tokens, const RequestScope& scope,
                                  int64_t tokens_to_leave) {
  std::vector<PageKey> keys;
  KVTIER_ASSIGN_OR_RETURN(std::unique_lock lock, HashThenLock(*cache, tokens, scope, keys));
  auto state = std::make_shared<SequenceState>(cache->shared_from_this(), scope);
  state->keys = std::move(keys);
  state->Match((std::ssize(tokens) - tokens_to_leave) / cache->page_size);
  lock.unlock();
  state->tokens.assign(tokens.begin(), tokens.end());
  return Access::Make<Prefix>(std::move(state));
}

void ClearHost(CacheState& cache) {
  for (SequenceState* sequence : cache.sequences) sequence->YieldHostPages();
  cache.host.Clear();
}

}  // namespace

absl::StatusOr<KvCache> KvCache::Create(const DevicePool& device_pool, const HostPool& host_pool,
                                        const KvCacheOptions& options) {
  KVTIER_RETURN_IF_ERROR(CheckRange("max_events", options.max_events, 0, kMaxEvents));
  KVTIER_RETURN_IF_ERROR(CheckRange("backup", static_cast<int>(options.backup), 0,
                                    static_cast<int>(BackupPolicy::kSelective)));
  if (options.storage.store && options.identity.model.empty()) {
    return internal::InvalidArgument(
        "identity.model is empty; a cache with a store needs it, or models of one shape would get "
        "each other's pages");
  }
  const KvGeometry& geometry = device_pool.geometry();
  KVTIER_ASSIGN_OR_RETURN(const PageHasher hasher, PageHasher::Create(options.identity, geometry));
  KVTIER_ASSIGN_OR_RETURN(
      EntryTable device_table,
      EntryTable::Create(device_pool.pages(), geometry.page_size(), options.eviction));
  KVTIER_ASSIGN_OR_RETURN(
      EntryTable host_table,
      EntryTable::Create(host_pool.pages(), geometry.page_size(), options.eviction));
  KVTIER_ASSIGN_OR_RETURN(TransferEngine engine,
                          TransferEngine::Create(device_pool, host_pool, options.transfer));
  KVTIER_ASSIGN_OR_RETURN(CacheOps ops, CacheOps::Create(device_pool.device()));
  internal::Backend& backend = *Access::Impl(device_pool.device());
  KVTIER_ASSIGN_OR_RETURN(
      OwnedStream backup_gate,
      backend.CreateStream(internal::StreamPriority::kNormal, "kvtier backup gate"));
  KVTIER_ASSIGN_OR_RETURN(
      OwnedStream load_gate,
      backend.CreateStream(internal::StreamPriority::kNormal, "kvtier load gate"));
  auto state = std::make_shared<CacheState>(
      CacheState::Parts{std::move(engine), std::move(ops), std::move(backup_gate),
                        std::move(load_gate), hasher, std::move(device_table),
                        std::move(host_table)},
      options);
  if (options.storage.store) {
    KVTIER_ASSIGN_OR_RETURN(state->storage, internal::StorageTier::Create(*state, options.storage));
  }
  // The handles own the state and the deferred steps. All else points to the state alone.
  const auto owner =
      std::make_shared<std::pair<std::shared_ptr<CacheState>, internal::DeferredSteps>>(
          state, internal::DeferredSteps());
  state->deferred_steps = std::shared_ptr<internal::DeferredSteps>(owner, &owner->second);
  return KvCache(std::shared_ptr<CacheState>(owner, state.get()));
}

absl::StatusOr<Prefetch> KvCache::StartPrefetch(absl::Span<const Token> tokens,
                                                const RequestScope& scope) const {
  std::vector<PageKey> keys;
  KVTIER_ASSIGN_OR_RETURN(const std::unique_lock lock, HashThenLock(*impl_, tokens, scope, keys));
  auto request = std::make_shared<SequenceState>(impl_->shared_from_this(), scope);
  request->tokens.assign(tokens.begin(), tokens.end());
  request->keys = std::move(keys);
  return Access::Make<Prefetch>(std::make_shared<internal::PrefetchState>(std::move(request)));
}

absl::StatusOr<Prefix> KvCache::Match(absl::Span<const Token> tokens,
                                      const RequestScope& scope) const {
  return HoldPrefix(impl_, tokens, scope, /*tokens_to_leave=*/1);
}

absl::StatusOr<Prefix> KvCache::Pin(absl::Span<const Token> tokens,
                                    const RequestScope& scope) const {
  return HoldPrefix(impl_, tokens, scope, /*tokens_to_leave=*/0);
}

absl::StatusOr<Hit> KvCache::Lookup(absl::Span<const Token> tokens,
                                    const RequestScope& scope) const {
  std::vector<PageKey> keys;
  KVTIER_ASSIGN_OR_RETURN(const std::unique_lock lock, HashThenLock(*impl_, tokens, scope, keys));
  keys.resize((tokens.size() - 1) / impl_->page_size);
  std::vector<internal::EntryId> found;
  impl_->device.table().FindRun(keys, found);
  const int64_t on_device = std::ssize(found);
  impl_->host.table().FindRun(absl::MakeSpan(keys).subspan(on_device), found);
  return Hit{on_device * impl_->page_size, (std::ssize(found) - on_device) * impl_->page_size};
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the prefix is consumed.
absl::StatusOr<Sequence> KvCache::Begin(Prefix prefix) const {
  const std::shared_ptr<SequenceState>& state = Access::Impl(prefix);
  if (!state) return InvalidArgument("prefix is empty");
  if (state->cache != impl_) return InvalidArgument("prefix belongs to another cache");
  const std::lock_guard lock(impl_->mutex);
  KVTIER_RETURN_IF_ERROR(impl_->monitor->status());
  if (state->epoch != impl_->epoch) {
    return absl::FailedPreconditionError("the weights version has changed; match the tokens again");
  }
  state->Begin();
  return Access::Make<Sequence>(state);
}

absl::StatusOr<Step> KvCache::Prepare(absl::Span<const StepItem> batch, Stream stream) const {
  internal::AbandonDeferredSteps(*impl_, stream);
  const auto step = std::make_shared<internal::StepState>(impl_->shared_from_this(), stream);
  step->rows.reserve(batch.size());
  for (size_t i = 0; i < batch.size(); ++i) {
    if (batch[i].sequence == nullptr || !Access::Impl(*batch[i].sequence)) {
      return InvalidArgument("batch[", i, "] is an empty sequence");
    }
    const std::shared_ptr<SequenceState>& state = Access::Impl(*batch[i].sequence);
    if (state->cache != impl_) return InvalidArgument("batch[", i, "] belongs to another cache");
    step->rows.push_back({state, batch[i].tokens});
  }
  const std::lock_guard lock(impl_->mutex);
  KVTIER_RETURN_IF_ERROR(internal::PrepareStep(*step));
  return Access::Make<Step>(step);
}

int64_t KvCache::available_pages() const {
  const std::lock_guard lock(impl_->mutex);
  return impl_->device.available();
}

absl::Status KvCache::SetWeightsVersion(const std::string& version) const {
  const std::lock_guard lock(impl_->mutex);
  if (version == impl_->identity.weights_version) return absl::OkStatus();
  ModelIdentity identity = impl_->identity;
  identity.weights_version = version;
  KVTIER_ASSIGN_OR_RETURN(impl_->hasher, PageHasher::Create(identity, device_pool().geometry()));
  impl_->identity = std::move(identity);
  ++impl_->epoch;
  impl_->device.Clear();
  ClearHost(*impl_);
  return absl::OkStatus();
}

absl::Status KvCache::Clear(Tier tier) const {
  const std::lock_guard lock(impl_->mutex);
  switch (tier) {
    case Tier::kDevice:
      impl_->device.Clear();
      return absl::OkStatus();
    case Tier::kHost:
      ClearHost(*impl_);
      return absl::OkStatus();
  }
  return InvalidArgument("tier is ", static_cast<int>(tier), "; it must be kDevice or kHost");
}

absl::Status KvCache::Drain(absl::Duration timeout) const {
  const absl::Time start = absl::Now();
  if (impl_->storage) {
    std::unique_lock lock(impl_->mutex);
    if (!impl_->storage->Drain(lock, timeout)) {
      return absl::DeadlineExceededError("stores or fetches are still running");
    }
  }
  return impl_->monitor->Drain(timeout - (absl::Now() - start));
}

CacheStats KvCache::stats() const {
  CacheStats stats;
  stats.transfers = impl_->engine.stats();
  stats.backup_latency = impl_->monitor->latency(Direction::kBackup);
  stats.load_latency = impl_->monitor->latency(Direction::kLoad);
  const std::lock_guard lock(impl_->mutex);
  stats.requests = impl_->requests;
  stats.input_tokens = impl_->input_tokens;
  stats.device = impl_->device.stats();
  stats.device.hit_tokens = impl_->hits.device_tokens;
  stats.host = impl_->host.stats();
  stats.host.hit_tokens = impl_->hits.host_tokens;
  if (impl_->storage) stats.storage = impl_->storage->stats();
  stats.storage.hit_tokens = impl_->hits.storage_tokens;
  stats.dropped_backups = impl_->dropped_backups;
  return stats;
}

CacheEvents KvCache::TakeEvents() const {
  const std::lock_guard lock(impl_->mutex);
  return impl_->feed.Take();
}

const DevicePool& KvCache::device_pool() const { return impl_->engine.device_pool(); }
const HostPool& KvCache::host_pool() const { return impl_->engine.host_pool(); }

}  // namespace kvtier
