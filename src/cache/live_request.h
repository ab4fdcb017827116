#pragma once

#include <cassert>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "cache/cache_state.h"
#include "cache/page_table.h"
#include "cache/request.h"
#include "tier/fetch.h"

namespace kvtier::internal {

// A request with a page table for each layer group, from its match to its end: what a Prefix and
// then a Sequence point to. It keeps its cache alive. The constructors and the destructor are
// called without the cache's lock; all other calls but cache() need it.
class LiveRequest {
 public:
  // Holds nothing yet.
  LiveRequest(std::shared_ptr<CacheState> cache, Request request);
  // Becomes a fork by ForkFrom.
  explicit LiveRequest(std::shared_ptr<CacheState> cache);
  LiveRequest(const LiveRequest&) = delete;
  LiveRequest& operator=(const LiveRequest&) = delete;
  ~LiveRequest();

  const std::shared_ptr<CacheState>& cache() const { return cache_; }
  const Request& request() const {
    mutex_.AssertHeld();
    return *request_;
  }
  const PageTable& table(int group) const {
    mutex_.AssertHeld();
    return *tables_[group];
  }
  bool suspended() const {
    mutex_.AssertHeld();
    return suspended_;
  }
  Hit hit() const;
  bool in_step() const {
    mutex_.AssertHeld();
    return in_step_;
  }

  // As a prefix. Holds the longest hit of at most `max_pages`, under the keys of the current
  // weights version. May be repeated.
  absl::Status Match(int64_t max_pages);
  void CutMatch(int64_t max_pages);
  absl::StatusOr<int64_t> CatchUp();
  // These pages count as hits in storage from the next match on.
  void NoteFetched(PageRange pages);

  // As KvCache's and Sequence's.
  absl::Status Begin();
  absl::Status Append(absl::Span<const Token> tokens);
  // Takes back the token that was just appended.
  void UndoAppend() {
    mutex_.AssertHeld();
    request_->ForgetIds(request_->known_tokens() - 1);
  }
  absl::Status Truncate(int64_t tokens);
  absl::Status ForkFrom(LiveRequest& parent);
  absl::Status Suspend();

  // As a row of a step: it enters and plans. Then it takes its pages and, in the end, commits or
  // abandons the step, or else it leaves as it came. The spans have an item for each group.
  void EnterStep(int64_t tokens, absl::Span<StepPages> step) {
    mutex_.AssertHeld();
    assert(!in_step_);
    in_step_ = true;
    ForEachTable(step, [&](PageTable& table, StepPages& own) { table.PlanStep(tokens, own); });
  }
  void LeaveStep();
  void TakeStep(int64_t tokens, absl::Span<StepPages> step) {
    mutex_.AssertHeld();
    if (suspended_) Resume();
    ForEachTable(step, [&](PageTable& table, StepPages& own) { table.TakeStep(tokens, own); });
  }
  void CommitStep(int64_t tokens, const FencePtr& end, absl::Span<BackupBatch> backups) {
    mutex_.AssertHeld();
    in_step_ = false;
    request_->SetComputed(request_->computed() + tokens);
    ForEachTable(backups,
                 [&](PageTable& table, BackupBatch& own) { table.CommitStep(tokens, end, own); });
  }
  void AbandonStep(const FencePtr& end);

 private:
  // Inline, and with no loop for one group: every row of every decode step comes here three times.
  template <typename Item, typename Call>
  void ForEachTable(absl::Span<Item> items, Call call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    call(*tables_.front(), items.front());
    for (size_t i = 1; i < items.size(); ++i) call(*tables_[i], items[i]);
  }
  void Resume() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // No full group has fewer than `limit` pages.
  void HoldLongestHit(int64_t limit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FindResumePoints() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckNotInStep() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<CacheState> cache_;
  Mutex& mutex_;
  std::optional<Request> request_ ABSL_GUARDED_BY(mutex_);
  // Made by the first match.
  absl::InlinedVector<std::unique_ptr<PageTable>, 3> tables_ ABSL_GUARDED_BY(mutex_);
  // Of the last match.
  int64_t max_pages_ ABSL_GUARDED_BY(mutex_) = 0;
  // The same, less what Truncate has cut.
  int64_t reach_ ABSL_GUARDED_BY(mutex_) = 0;
  bool in_step_ ABSL_GUARDED_BY(mutex_) = false;
  bool suspended_ ABSL_GUARDED_BY(mutex_) = false;
  Hit hit_ ABSL_GUARDED_BY(mutex_);
  PageRange fetched_ ABSL_GUARDED_BY(mutex_);
  // How many of the request's forks are running, this one included. Null until it begins.
  std::shared_ptr<int64_t> forks_ ABSL_GUARDED_BY(mutex_) ABSL_PT_GUARDED_BY(mutex_);
};

}  // namespace kvtier::internal
