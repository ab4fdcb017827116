#include "kvtier/kv_cache.h"

#include <utility>

#include "cache/cache_root.h"
#include "cache/flush.h"
#include "cache/live_request.h"
#include "cache/prefetch_state.h"
#include "cache/step_state.h"
#include "core/access.h"
#include "core/status.h"

namespace kvtier {
namespace {

using internal::Access;
using internal::CacheState;
using internal::InvalidArgument;
using internal::KeyVersion;
using internal::LiveRequest;
using internal::MutexLock;
using internal::OpenStep;

struct HashedTokens {
  KeyVersion version;
  std::vector<PageKey> keys;
};

// Hashes outside the lock, which it would hold for most of a request's time. So the weights version
// may have changed by the time that this returns.
absl::StatusOr<HashedTokens> Hash(const CacheState& cache, absl::Span<const Token> tokens,
                                  const RequestScope& scope) {
  KVTIER_RETURN_IF_ERROR(
      internal::CheckRange("the number of tokens", tokens.size(), 1, internal::kMaxTokens));
  const KeyVersion version = [&] {
    const MutexLock lock(cache.mutex());
    return cache.key_version();
  }();
  KVTIER_ASSIGN_OR_RETURN(std::vector<PageKey> keys, version.hasher.Keys(tokens, scope));
  KVTIER_RETURN_IF_ERROR(cache.link().status());
  return HashedTokens{version, std::move(keys)};
}

absl::StatusOr<std::shared_ptr<LiveRequest>> NewRequest(const std::shared_ptr<CacheState>& cache,
                                                        absl::Span<const Token> tokens,
                                                        const RequestScope& scope) {
  KVTIER_ASSIGN_OR_RETURN(HashedTokens hashed, Hash(*cache, tokens, scope));
  return std::make_shared<LiveRequest>(
      cache,
      internal::Request(tokens, scope, hashed.version, std::move(hashed.keys), cache->page_size()));
}

absl::StatusOr<Prefix> HoldPrefix(const std::shared_ptr<CacheState>& cache,
                                  absl::Span<const Token> tokens, const RequestScope& scope,
                                  int64_t tokens_to_leave) {
  KVTIER_ASSIGN_OR_RETURN(const std::shared_ptr<LiveRequest> live,
                          NewRequest(cache, tokens, scope));
  const MutexLock lock(cache->mutex());
  KVTIER_RETURN_IF_ERROR(live->Match((std::ssize(tokens) - tokens_to_leave) / cache->page_size()));
  return Access::Make<Prefix>(live);
}

bool IsOwn(const std::shared_ptr<CacheState>& cache, const Sequence* sequence) {
  return sequence != nullptr && Access::Impl(*sequence) &&
         Access::Impl(*sequence)->cache() == cache;
}

// Why `list[i]` is not.
absl::Status NotOwn(const Sequence* sequence, const char* list, size_t i) {
  const bool is_empty = sequence == nullptr || !Access::Impl(*sequence);
  return InvalidArgument(list, "[", i,
                         is_empty ? "] is an empty sequence" : "] belongs to another cache");
}

absl::StatusOr<std::unique_ptr<OpenStep>> NewStep(const std::shared_ptr<CacheState>& cache,
                                                  absl::Span<const StepItem> batch, Stream stream) {
  std::vector<OpenStep::Row> rows;
  rows.reserve(batch.size());
  for (size_t i = 0; i < batch.size(); ++i) {
    if (!IsOwn(cache, batch[i].sequence)) return NotOwn(batch[i].sequence, "batch", i);
    rows.push_back({Access::Impl(*batch[i].sequence), batch[i].tokens});
  }
  return std::make_unique<OpenStep>(cache, std::move(rows), stream);
}

}  // namespace

absl::StatusOr<KvCache> KvCache::Create(const DevicePool& device_pool, const HostPool& host_pool,
                                        const KvCacheOptions& options) {
  KVTIER_ASSIGN_OR_RETURN(const ModelGeometry model,
                          ModelGeometry::Create({{device_pool.geometry()}}));
  return Create(model, {{device_pool, host_pool}}, options);
}

absl::StatusOr<KvCache> KvCache::Create(const ModelGeometry& model,
                                        absl::Span<const GroupPools> pools,
                                        const KvCacheOptions& options) {
  KVTIER_ASSIGN_OR_RETURN(std::shared_ptr<CacheState> state,
                          CacheState::Create(model, pools, options));
  return KvCache(std::make_shared<internal::CacheRoot>(std::move(state)));
}

absl::StatusOr<Prefetch> KvCache::StartPrefetch(absl::Span<const Token> tokens,
                                                const RequestScope& scope) const {
  KVTIER_ASSIGN_OR_RETURN(std::shared_ptr<LiveRequest> live,
                          NewRequest(impl_->state(), tokens, scope));
  return Access::Make<Prefetch>(std::make_shared<internal::PrefetchState>(std::move(live)));
}

absl::StatusOr<Prefix> KvCache::Match(absl::Span<const Token> tokens,
                                      const RequestScope& scope) const {
  return HoldPrefix(impl_->state(), tokens, scope, /*tokens_to_leave=*/1);
}

absl::StatusOr<Prefix> KvCache::Pin(absl::Span<const Token> tokens,
                                    const RequestScope& scope) const {
  return HoldPrefix(impl_->state(), tokens, scope, /*tokens_to_leave=*/0);
}

absl::StatusOr<Hit> KvCache::Lookup(absl::Span<const Token> tokens,
                                    const RequestScope& scope) const {
  const CacheState& cache = *impl_->state();
  const int64_t page_size = cache.page_size();
  while (true) {
    KVTIER_ASSIGN_OR_RETURN(const HashedTokens hashed, Hash(cache, tokens, scope));
    const auto keys = absl::MakeSpan(hashed.keys).first((tokens.size() - 1) / page_size);
    const MutexLock lock(cache.mutex());
    if (hashed.version.generation != cache.key_version().generation) continue;
    const auto [cached, on_device] = cache.Lookup(keys);
    return Hit{on_device * page_size, (cached - on_device) * page_size};
  }
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the prefix is consumed.
absl::StatusOr<Sequence> KvCache::Begin(Prefix prefix) const {
  const std::shared_ptr<LiveRequest>& live = Access::Impl(prefix);
  if (!live) return InvalidArgument("prefix is empty");
  if (live->cache() != impl_->state()) return InvalidArgument("prefix belongs to another cache");
  const MutexLock lock(impl_->state()->mutex());
  KVTIER_RETURN_IF_ERROR(live->Begin());
  return Access::Make<Sequence>(live);
}

absl::StatusOr<Step> KvCache::Prepare(absl::Span<const StepItem> batch, Stream stream) const {
  const std::shared_ptr<CacheState>& cache = impl_->state();
  impl_->deferred_steps()->Abandon(stream);
  KVTIER_ASSIGN_OR_RETURN(std::unique_ptr<OpenStep> step, NewStep(cache, batch, stream));
  {
    const MutexLock lock(cache->mutex());
    KVTIER_RETURN_IF_ERROR(step->Open());
  }
  return Access::Make<Step>(
      std::make_shared<internal::StepState>(cache, impl_->deferred_steps(), std::move(step)));
}

int64_t KvCache::available_pages(int group) const {
  const auto groups = impl_->state()->groups();
  const MutexLock lock(impl_->state()->mutex());
  return group >= 0 && group < std::ssize(groups) ? groups[group]->device().available() : 0;
}

absl::StatusOr<std::vector<int64_t>> KvCache::PagesNeeded(absl::Span<const StepItem> batch) const {
  KVTIER_ASSIGN_OR_RETURN(const std::unique_ptr<OpenStep> step,
                          NewStep(impl_->state(), batch, Stream()));
  const MutexLock lock(impl_->state()->mutex());
  return step->CountPages();
}

absl::Status KvCache::Append(absl::Span<const Sequence* const> sequences,
                             absl::Span<const Token> tokens) const {
  if (sequences.size() != tokens.size()) {
    return InvalidArgument("there are ", sequences.size(), " sequences and ", tokens.size(),
                           " tokens; each sequence takes one");
  }
  for (size_t i = 0; i < sequences.size(); ++i) {
    if (!IsOwn(impl_->state(), sequences[i])) return NotOwn(sequences[i], "sequences", i);
  }
  const MutexLock lock(impl_->state()->mutex());
  for (size_t i = 0; i < sequences.size(); ++i) {
    const absl::Status status = Access::Impl(*sequences[i])->Append(tokens.subspan(i, 1));
    if (status.ok()) continue;
    while (i > 0) Access::Impl(*sequences[--i])->UndoAppend();
    return status;
  }
  return absl::OkStatus();
}

absl::Status KvCache::SetWeightsVersion(const std::string& version) const {
  return impl_->state()->SetWeightsVersion(version);
}

absl::Status KvCache::Clear(Tier tier) const {
  if (tier != Tier::kDevice && tier != Tier::kHost) {
    return InvalidArgument("tier is ", static_cast<int>(tier), "; it must be kDevice or kHost");
  }
  const MutexLock lock(impl_->state()->mutex());
  for (const auto& group : impl_->state()->groups()) {
    tier == Tier::kDevice ? group->device().Clear() : group->ClearHost();
  }
  return absl::OkStatus();
}

absl::Status KvCache::Drain(absl::Duration timeout) const { return impl_->state()->Drain(timeout); }

absl::Status KvCache::Flush(absl::Duration timeout) const {
  return internal::Flush(*impl_->state(), timeout);
}

CacheStats KvCache::stats() const { return impl_->state()->stats(); }
CacheEvents KvCache::TakeEvents() const { return impl_->state()->TakeEvents(); }

const ModelGeometry& KvCache::model() const { return impl_->state()->model(); }
absl::Span<const GroupPools> KvCache::pools() const { return impl_->state()->pools(); }
const DevicePool& KvCache::device_pool() const { return pools().front().device; }
const HostPool& KvCache::host_pool() const { return pools().front().host; }

}  // namespace kvtier
