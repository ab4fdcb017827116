#include "cache/prefetch_state.h"

#include <utility>

#include "absl/time/clock.h"
#include "core/access.h"
#include "core/status.h"

namespace kvtier::internal {

PrefetchState::PrefetchState(std::shared_ptr<LiveRequest> live)
    : cache_(live->cache()),
      mutex_(cache_->mutex()),
      fetcher_(cache_->group().host_tier().fetcher()),
      live_(std::move(live)) {
  const MutexLock lock(mutex_);
  BeginFetch(live_->request());
}

PrefetchState::~PrefetchState() {
  const MutexLock lock(mutex_);
  fetcher_.Stop(*fetch_);
  fetch_.reset();
}

void PrefetchState::BeginFetch(const Request& request) {
  const auto keys = request.keys().first(request.matchable_pages());
  fetch_ = fetcher_.Begin(keys, request.generation(), cache_->group().device().CountRun(keys));
}

bool PrefetchState::done() const {
  const MutexLock lock(mutex_);
  return fetch_->done();
}

absl::Status PrefetchState::Await(absl::Duration timeout) const {
  const absl::Time deadline = absl::Now() + timeout;
  const MutexLock lock(mutex_);
  // Expedite may put another fetch in its place meanwhile.
  while (!fetch_->done()) {
    if (const StoreFetcher::Handle fetch = fetch_;
        !fetcher_.Await(*fetch, deadline - absl::Now())) {
      return absl::DeadlineExceededError("the prefetch is still running");
    }
  }
  return absl::OkStatus();
}

absl::Status PrefetchState::Match(LiveRequest& live) {
  if (fetch_->generation() == live.request().generation()) live.NoteFetched(fetch_->fetched());
  return live.Match(live.request().matchable_pages());
}

void PrefetchState::Expedite() {
  const MutexLock lock(mutex_);
  if (live_) Expedite(*live_);
}

// Take reports an error of the match.
void PrefetchState::Expedite(LiveRequest& live) {
  if (!Match(live).ok()) return;
  const bool is_stale = fetch_->generation() != live.request().generation();
  const int64_t in_memory = live.table().cached_end();
  if (in_memory == live.request().matchable_pages()) return fetcher_.Stop(*fetch_);
  if (is_stale || fetch_->IsWorthRepeating(in_memory)) {
    fetcher_.Stop(*fetch_);
    BeginFetch(live.request());
  }
  fetcher_.Expedite(*fetch_);
}

absl::StatusOr<Prefix> PrefetchState::Take(absl::Duration timeout) {
  std::shared_ptr<LiveRequest> live;  // outlives the lock
  const MutexLock lock(mutex_);
  live.swap(live_);
  if (!live) return absl::FailedPreconditionError("the prefetch has already been taken");
  if (timeout > absl::ZeroDuration()) {
    Expedite(*live);
    fetcher_.Await(*fetch_, timeout);
  }
  const absl::Status matched = Match(*live);
  fetcher_.Stop(*fetch_);
  KVTIER_RETURN_IF_ERROR(cache_->link().status());
  KVTIER_RETURN_IF_ERROR(matched);
  return Access::Make<Prefix>(live);
}

}  // namespace kvtier::internal
