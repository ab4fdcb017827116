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

}  // namespace

absl::StatusOr<KvCache> KvCache::Create(const DevicePool& device_pool, const HostPool& host_pool,
                                        const KvCacheOptions& options) {
  KVTIER_ASSIGN_OR_RETURN(std::shared_ptr<CacheState> state,
                          CacheState::Create(device_pool, host_pool, options));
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
    const int64_t on_device = cache.group().device().CountRun(keys);
    const int64_t on_host = cache.group().host().CountRun(keys.subspan(on_device));
    return Hit{on_device * page_size, on_host * page_size};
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
  std::vector<OpenStep::Row> rows;
  rows.reserve(batch.size());
  for (size_t i = 0; i < batch.size(); ++i) {
    if (batch[i].sequence == nullptr || !Access::Impl(*batch[i].sequence)) {
      return InvalidArgument("batch[", i, "] is an empty sequence");
    }
    const std::shared_ptr<LiveRequest>& live = Access::Impl(*batch[i].sequence);
    if (live->cache() != cache) return InvalidArgument("batch[", i, "] belongs to another cache");
    rows.push_back({live, batch[i].tokens});
  }
  auto step = std::make_unique<OpenStep>(cache, std::move(rows), stream);
  {
    const MutexLock lock(cache->mutex());
    KVTIER_RETURN_IF_ERROR(step->Open());
  }
  return Access::Make<Step>(
      std::make_shared<internal::StepState>(cache, impl_->deferred_steps(), std::move(step)));
}

int64_t KvCache::available_pages() const {
  const MutexLock lock(impl_->state()->mutex());
  return impl_->state()->group().device().available();
}

absl::Status KvCache::SetWeightsVersion(const std::string& version) const {
  return impl_->state()->SetWeightsVersion(version);
}

absl::Status KvCache::Clear(Tier tier) const {
  const MutexLock lock(impl_->state()->mutex());
  switch (tier) {
    case Tier::kDevice:
      impl_->state()->group().device().Clear();
      return absl::OkStatus();
    case Tier::kHost:
      impl_->state()->group().ClearHost();
      return absl::OkStatus();
  }
  return InvalidArgument("tier is ", static_cast<int>(tier), "; it must be kDevice or kHost");
}

absl::Status KvCache::Drain(absl::Duration timeout) const { return impl_->state()->Drain(timeout); }

absl::Status KvCache::Flush(absl::Duration timeout) const {
  return internal::Flush(*impl_->state(), timeout);
}

CacheStats KvCache::stats() const { return impl_->state()->stats(); }
CacheEvents KvCache::TakeEvents() const { return impl_->state()->TakeEvents(); }

const DevicePool& KvCache::device_pool() const {
  return impl_->state()->group().engine().device_pool();
}

const HostPool& KvCache::host_pool() const { return impl_->state()->group().engine().host_pool(); }

}  // namespace kvtier
