#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "cache/cache_state.h"
#include "cache/page_table.h"
#include "cache/request.h"
#include "tier/fetch.h"

namespace kvtier::internal {

// A request with its page table, from its match to its end: what a Prefix and then a Sequence point
// to. It keeps its cache alive. The constructors and the destructor are called without the cache's
// lock; all other calls but cache() need it.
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
  const PageTable& table() const {
    mutex_.AssertHeld();
    return *table_;
  }
  Hit hit() const;
  bool in_step() const {
    mutex_.AssertHeld();
    return in_step_;
  }

  // As a prefix. Holds what the tiers have of the first `max_pages`, under the keys of the current
  // weights version. May be repeated.
  absl::Status Match(int64_t max_pages);
  void CutMatch(int64_t max_pages);
  // These pages count as hits in storage from the next match on.
  void NoteFetched(PageRange pages);

  // As KvCache's and Sequence's.
  absl::Status Begin();
  absl::Status Append(absl::Span<const Token> tokens);
  absl::Status Truncate(int64_t tokens);
  absl::Status ForkFrom(LiveRequest& parent);
  absl::Status Suspend();

  // As a row of a step: it enters and plans. Then it takes its pages and, in the end, commits or
  // abandons the step, or else it leaves as it came.
  void EnterStep(int64_t tokens, StepPages& step);
  void LeaveStep();
  void TakeStep(int64_t tokens, StepPages& step);
  void CommitStep(int64_t tokens, const FencePtr& end, BackupBatch& backup);
  void AbandonStep(const FencePtr& end);

 private:
  absl::Status CheckNotInStep() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<CacheState> cache_;
  Mutex& mutex_;
  std::optional<Request> request_ ABSL_GUARDED_BY(mutex_);
  // Made by the first match.
  std::optional<PageTable> table_ ABSL_GUARDED_BY(mutex_);
  bool in_step_ ABSL_GUARDED_BY(mutex_) = false;
  bool suspended_ ABSL_GUARDED_BY(mutex_) = false;
  Hit hit_ ABSL_GUARDED_BY(mutex_);
  PageRange fetched_ ABSL_GUARDED_BY(mutex_);
  // How many of the request's forks are running, this one included. Null until it begins.
  std::shared_ptr<int64_t> forks_ ABSL_GUARDED_BY(mutex_) ABSL_PT_GUARDED_BY(mutex_);
};

}  // namespace kvtier::internal
