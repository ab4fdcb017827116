#include "cache/live_request.h"

#include <algorithm>
#include <cassert>
#include <utility>

#include "cache/full_table.h"
#include "cache/tail_table.h"
#include "core/status.h"

namespace kvtier::internal {

LiveRequest::LiveRequest(std::shared_ptr<CacheState> cache)
    : cache_(std::move(cache)), mutex_(cache_->mutex()) {}

LiveRequest::LiveRequest(std::shared_ptr<CacheState> cache, Request request)
    : cache_(std::move(cache)), mutex_(cache_->mutex()), request_(std::move(request)) {}

LiveRequest::~LiveRequest() {
  if (tables_.empty()) return;
  const MutexLock lock(mutex_);
  cache_->mutex().AssertHeld();
  assert(!in_step_);
  if (forks_) {
    cache_->running().Remove(*request_);
    if (cache_->has_tails()) {
      cache_->partings().Record(
          request_->keys().subspan(request_->prompt_tokens() / request_->page_size()));
    }
    const bool is_last_fork = --*forks_ == 0;
    for (const auto& table : tables_) table->End(is_last_fork);
  }
  tables_.clear();
}

Hit LiveRequest::hit() const {
  mutex_.AssertHeld();
  return hit_;
}

absl::Status LiveRequest::Match(int64_t max_pages) {
  mutex_.AssertHeld();
  cache_->mutex().AssertHeld();
  if (const KeyVersion& now = cache_->key_version(); now.generation != request_->generation()) {
    tables_.clear();
    fetched_ = {};
    KVTIER_RETURN_IF_ERROR(request_->Rekey(now));
  }
  for (const auto& group : cache_->groups().subspan(tables_.size())) {
    if (group->is_full()) {
      tables_.push_back(std::make_unique<FullTable>(*group, *request_));
    } else {
      tables_.push_back(std::make_unique<TailTable>(*group, *request_));
    }
  }
  int64_t limit = reach_ = max_pages_ = max_pages;
  for (const auto& table : tables_) limit = std::min(limit, table->Match(max_pages));
  HoldLongestHit(limit);
  return absl::OkStatus();
}

void LiveRequest::CutMatch(int64_t max_pages) {
  mutex_.AssertHeld();
  reach_ = std::min(reach_, max_pages);
  const int64_t hit = request_->full_pages();
  if (max_pages < hit || cache_->has_store()) HoldLongestHit(std::min(hit, max_pages));
}

absl::StatusOr<int64_t> LiveRequest::CatchUp() {
  mutex_.AssertHeld();
  cache_->mutex().AssertHeld();
  KVTIER_RETURN_IF_ERROR(cache_->link().status());
  KVTIER_RETURN_IF_ERROR(Match(max_pages_));
  const int64_t cached = request_->full_pages();
  // All ranks must give the running sequences the same resume points, whatever their hits.
  const int64_t coming = cache_->running().Await(
      request_->keys().first(max_pages_), cache_->has_store() ? 0 : cached, request_->generation());
  return std::max<int64_t>(0, coming - cached) * request_->page_size();
}

void LiveRequest::HoldLongestHit(int64_t limit) {
  const int64_t page_size = request_->page_size();
  const int64_t cached = cache_->FitToTails(request_->keys().first(limit));
  // With a store the ranks' hits differ until they agree, and their devices must not.
  const int64_t reach = cache_->has_store() ? reach_ : cached;
  int64_t on_device = cached;
  for (const auto& group : cache_->groups()) {
    const int64_t own = tables_[group->index()]->CutMatch(cached, reach);
    on_device = std::min(on_device, cache_->LeadingPages(*group, cached, own));
  }
  const int64_t fetched =
      std::max<int64_t>(0, std::min(fetched_.end, cached) - std::max(fetched_.begin, on_device));
  request_->SetComputed(cached * page_size);
  hit_ = {.device_tokens = on_device * page_size,
          .host_tokens = (cached - on_device - fetched) * page_size,
          .storage_tokens = fetched * page_size};
}

void LiveRequest::NoteFetched(PageRange pages) {
  mutex_.AssertHeld();
  fetched_.Cover(pages);
}

absl::Status LiveRequest::Begin() {
  mutex_.AssertHeld();
  cache_->mutex().AssertHeld();
  KVTIER_RETURN_IF_ERROR(cache_->link().status());
  if (request_->generation() != cache_->key_version().generation) {
    return absl::FailedPreconditionError("the weights version has changed; match the tokens again");
  }
  CutMatch(request_->matchable_pages());
  if (cache_->has_tails()) FindResumePoints();
  for (const auto& table : tables_) table->Begin();
  cache_->running().Add(*request_);
  forks_ = std::make_shared<int64_t>(1);
  cache_->CountRequest(request_->known_tokens(), hit_);
  return absl::OkStatus();
}

// Its hit, where it parts from earlier requests, and the end of its prompt. The tables add its end.
void LiveRequest::FindResumePoints() {
  cache_->mutex().AssertHeld();
  const int64_t hit = request_->full_pages();
  const int64_t seen = cache_->partings().Record(request_->keys());
  request_->AddResumePoint({hit, /*is_shared=*/true});
  request_->AddResumePoint(
      {std::clamp(seen, hit, request_->matchable_pages()), /*is_shared=*/true});
  request_->AddResumePoint({request_->matchable_pages()});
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
  const auto tables = absl::MakeSpan(tables_).first(rolls_back ? tables_.size() : 0);
  for (const auto& table : tables) KVTIER_RETURN_IF_ERROR(table->CheckRollBack(tokens));
  request_->Truncate(tokens);
  for (const auto& table : tables) table->Trim();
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
  request_.emplace(original);
  for (const auto& table : parent.tables_) tables_.push_back(table->Fork(*request_));
  hit_ = parent.hit_;
  forks_ = parent.forks_;
  ++*forks_;
  return absl::OkStatus();
}

absl::Status LiveRequest::Suspend() {
  mutex_.AssertHeld();
  KVTIER_RETURN_IF_ERROR(cache_->link().status());
  KVTIER_RETURN_IF_ERROR(CheckNotInStep());
  // Each group caches what is due, also on a rank where an earlier one has no room.
  absl::Status room;
  for (const auto& table : tables_) room.Update(table->CheckRoomToSuspend());
  KVTIER_RETURN_IF_ERROR(room);
  for (size_t i = 0; i < tables_.size(); ++i) {
    const absl::Status status = tables_[i]->BackUpToSuspend();
    if (status.ok()) continue;
    while (i > 0) tables_[--i]->CancelSuspension();
    return status;
  }
  for (const auto& table : tables_) table->Suspend();
  suspended_ = true;
  cache_->mutex().AssertHeld();
  cache_->running().Remove(*request_);
  return absl::OkStatus();
}

void LiveRequest::Resume() {
  cache_->mutex().AssertHeld();
  suspended_ = false;
  cache_->running().Add(*request_);
}

void LiveRequest::LeaveStep() {
  mutex_.AssertHeld();
  in_step_ = false;
  for (const auto& table : tables_) table->UndoStep();
}

void LiveRequest::AbandonStep(const FencePtr& end) {
  mutex_.AssertHeld();
  in_step_ = false;
  for (const auto& table : tables_) table->AbandonStep(end);
}

}  // namespace kvtier::internal
