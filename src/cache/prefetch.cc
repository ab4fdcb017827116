#include "kvtier/prefetch.h"

#include <utility>

#include "cache/prefetch_state.h"
#include "core/status.h"

namespace kvtier {
namespace internal {

PrefetchState::PrefetchState(std::shared_ptr<SequenceState> request)
    : cache_(request->cache), request_(std::move(request)) {
  if (!cache_->storage) return;
  const auto first = request_->keys.begin();
  fetch_ = cache_->storage->StartFetch({first, first + request_->matchable_pages()});
}

PrefetchState::~PrefetchState() {
  const std::lock_guard lock(cache_->mutex);
  if (fetch_) cache_->storage->Stop(*fetch_);
}

bool PrefetchState::done() const {
  const std::lock_guard lock(cache_->mutex);
  return !fetch_ || fetch_->done || fetch_->stopped;
}

absl::StatusOr<Prefix> PrefetchState::Take(absl::Duration timeout) {
  std::shared_ptr<SequenceState> request;  // outlives the lock
  std::unique_lock lock(cache_->mutex);
  request.swap(request_);
  if (!request) return absl::FailedPreconditionError("the prefetch has already been taken");
  if (fetch_) {
    cache_->storage->Await(*fetch_, lock, timeout);
    // Nothing is evicted between here and the match.
    cache_->storage->Stop(*fetch_);
  }
  KVTIER_RETURN_IF_ERROR(cache_->monitor->status());
  if (request->epoch != cache_->epoch) {
    request->epoch = cache_->epoch;
    request->hasher = cache_->hasher;
    KVTIER_ASSIGN_OR_RETURN(request->keys, request->hasher.Keys(request->tokens, request->scope));
  } else if (fetch_) {
    request->fetched_begin = fetch_->begin;
    request->fetched_end = fetch_->end;
  }
  request->Match(request->matchable_pages());
  return Access::Make<Prefix>(request);
}

}  // namespace internal

bool Prefetch::done() const { return !impl_ || impl_->done(); }

absl::StatusOr<Prefix> Prefetch::Take(absl::Duration timeout) const {
  if (!impl_) return absl::FailedPreconditionError("the handle is empty");
  return impl_->Take(timeout);
}

}  // namespace kvtier
