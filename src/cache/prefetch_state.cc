#include "cache/prefetch_state.h"

#include <utility>

#include "absl/time/clock.h"
#include "core/access.h"
#include "core/status.h"

namespace kvtier::internal {

PrefetchState::PrefetchState(std::shared_ptr<LiveRequest> live)
    : cache_(live->cache()), mutex_(cache_->mutex()), live_(std::move(live)) {
  const MutexLock lock(mutex_);
  fetch_.emplace(*cache_, live_->request());
}

PrefetchState::~PrefetchState() {
  const MutexLock lock(mutex_);
  fetch_.reset();
}

bool PrefetchState::done() const {
  const MutexLock lock(mutex_);
  return !fetch_->FindPending();
}

// Expedite may put another fetch in its place meanwhile.
bool PrefetchState::AwaitFetch(absl::Duration timeout) const {
  const absl::Time deadline = absl::Now() + timeout;
  while (const std::optional<RequestFetch::Part> part = fetch_->FindPending()) {
    if (!part->fetcher().Await(*part->fetch, deadline - absl::Now())) return false;
  }
  return true;
}

absl::Status PrefetchState::Await(absl::Duration timeout) const {
  const MutexLock lock(mutex_);
  if (AwaitFetch(timeout)) return absl::OkStatus();
  return absl::DeadlineExceededError("the prefetch is still running");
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
  const int64_t in_memory = live.request().full_pages();
  if (in_memory == live.request().matchable_pages()) return fetch_->Stop();
  if (is_stale || fetch_->IsWorthRepeating(in_memory)) fetch_.emplace(*cache_, live.request());
  fetch_->Expedite();
}

absl::StatusOr<Prefix> PrefetchState::Take(absl::Duration timeout) {
  std::shared_ptr<LiveRequest> live;  // outlives the lock
  const MutexLock lock(mutex_);
  live.swap(live_);
  if (!live) return absl::FailedPreconditionError("the prefetch has already been taken");
  if (timeout > absl::ZeroDuration()) {
    Expedite(*live);
    AwaitFetch(timeout);
  }
  const absl::Status matched = Match(*live);
  fetch_->Stop();
  KVTIER_RETURN_IF_ERROR(cache_->link().status());
  KVTIER_RETURN_IF_ERROR(matched);
  return Access::Make<Prefix>(live);
}

}  // namespace kvtier::internal
