#include "cache/live_request.h"

#include <algorithm>
#include <cassert>
#include <utility>

#include "core/status.h"

namespace kvtier::internal {

LiveRequest::LiveRequest(std::shared_ptr<CacheState> cache)
    : cache_(std::move(cache)), mutex_(cache_->mutex()) {}

LiveRequest::LiveRequest(std::shared_ptr<CacheState> cache, Request request)
    : cache_(std::move(cache)), mutex_(cache_->mutex()), request_(std::move(request)) {}

LiveRequest::~LiveRequest() {
  if (!table_) return;
  const MutexLock lock(mutex_);
  assert(!in_step_);
  if (forks_) table_->End(/*is_last_fork=*/--*forks_ == 0);
  table_.reset();
}

Hit LiveRequest::hit() const {
  mutex_.AssertHeld();
  return hit_;
}

absl::Status LiveRequest::Match(int64_t max_pages) {
  mutex_.AssertHeld();
  cache_->mutex().AssertHeld();
  if (const KeyVersion& now = cache_->key_version(); now.generation != request_->generation()) {
    table_.reset();
    fetched_ = {};
    KVTIER_RETURN_IF_ERROR(request_->Rekey(now));
  }
  if (!table_) table_.emplace(cache_->group(), *request_);
  table_->Match(max_pages);
  CutMatch(max_pages);
  return absl::OkStatus();
}

void LiveRequest::CutMatch(int64_t max_pages) {
  mutex_.AssertHeld();
  table_->CutMatch(max_pages);
  const int64_t page_size = request_->page_size();
  const int64_t on_device = table_->device_end();
  const int64_t cached = table_->cached_end();
  const int64_t fetched =
      std::max<int64_t>(0, std::min(fetched_.end, cached) - std::max(fetched_.begin, on_device));
  request_->SetComputed(cached * page_size);
  hit_ = {.device_tokens = on_device * page_size,
          .host_tokens = (cached - on_device - fetched) * page_size,
          .storage_tokens = fetched * page_size};
}

void LiveRequest::NoteFetched(PageRange pages) {
  mutex_.AssertHeld();
  if (pages.begin == pages.end) return;
  if (fetched_.begin == fetched_.end) fetched_ = pages;
  fetched_ = {std::min(fetched_.begin, pages.begin), std::max(fetched_.end, pages.end)};
}

absl::Status LiveRequest::Begin() {
  mutex_.AssertHeld();
  cache_->mutex().AssertHeld();
  KVTIER_RETURN_IF_ERROR(cache_->link().status());
  if (request_->generation() != cache_->key_version().generation) {
    return absl::FailedPreconditionError("the weights version has changed; match the tokens again");
  }
  CutMatch(request_->matchable_pages());
  table_->Begin();
  forks_ = std::make_shared<int64_t>(1);
  cache_->CountRequest(request_->known_tokens(), hit_);
  return absl::OkStatus();
}

absl::Status LiveRequest::CheckNotInStep() const {
  if (!in_step_) return absl::OkStatus();
  return absl::FailedPreconditionError("the sequence is in a step; commit or drop that first");
}

absl::Status LiveRequest::Append(absl::Span<const Token> tokens) {
  mutex_.AssertHeld();
  return request_->Append(tokens);
}

absl::Status LiveRequest::Truncate(int64_t tokens) {
  mutex_.AssertHeld();
  KVTIER_RETURN_IF_ERROR(CheckRange("tokens", tokens, 0, kMaxTokens));
  KVTIER_RETURN_IF_ERROR(CheckNotInStep());
  const bool rolls_back = tokens < request_->computed();
  request_->Truncate(tokens);
  if (rolls_back) table_->Trim();
  return absl::OkStatus();
}

absl::Status LiveRequest::ForkFrom(LiveRequest& parent) {
  mutex_.AssertHeld();
  parent.mutex_.AssertHeld();
  assert(!request_);
  KVTIER_RETURN_IF_ERROR(cache_->link().status());
  KVTIER_RETURN_IF_ERROR(parent.CheckNotInStep());
  if (parent.suspended_) {
    return absl::FailedPreconditionError("the sequence is suspended; resume it first");
  }
  const Request& original = *parent.request_;
  if (original.full_pages() > std::ssize(original.keys())) {
    return absl::FailedPreconditionError(
        absl::StrCat("the sequence has computed ", original.computed(), " tokens but knows only ",
                     original.known_tokens(), "; append their ids first"));
  }
  // Publishing now ensures that no page becomes an entry while it has several owners.
  parent.table_->PublishAlone();
  table_.emplace(*parent.table_, request_.emplace(original));
  hit_ = parent.hit_;
  forks_ = parent.forks_;
  ++*forks_;
  return absl::OkStatus();
}

absl::Status LiveRequest::Suspend() {
  mutex_.AssertHeld();
  KVTIER_RETURN_IF_ERROR(cache_->link().status());
  KVTIER_RETURN_IF_ERROR(CheckNotInStep());
  KVTIER_RETURN_IF_ERROR(table_->Suspend());
  suspended_ = true;
  return absl::OkStatus();
}

void LiveRequest::EnterStep(int64_t tokens, StepPages& step) {
  mutex_.AssertHeld();
  assert(!in_step_);
  in_step_ = true;
  table_->PlanStep(tokens, step);
}

void LiveRequest::LeaveStep() {
  mutex_.AssertHeld();
  in_step_ = false;
  table_->UndoStep();
}

void LiveRequest::TakeStep(int64_t tokens, StepPages& step) {
  mutex_.AssertHeld();
  suspended_ = false;
  table_->TakeStep(tokens, step);
}

void LiveRequest::CommitStep(int64_t tokens, const FencePtr& end, BackupBatch& backup) {
  mutex_.AssertHeld();
  in_step_ = false;
  request_->SetComputed(request_->computed() + tokens);
  table_->EndStep(end);
  table_->Publish(backup);
}

void LiveRequest::AbandonStep(const FencePtr& end) {
  mutex_.AssertHeld();
  in_step_ = false;
  table_->EndStep(end);
  table_->DropUncomputed();
}

}  // namespace kvtier::internal
