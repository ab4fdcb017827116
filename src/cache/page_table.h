#pragma once

#include <cstdint>
#include <memory>

#include "cache/backup_batch.h"
#include "cache/request.h"
#include "cache/step_pages.h"

namespace kvtier::internal {

// A request's device pages from page `first` on.
struct PageRun {
  int64_t first = 0;
  absl::Span<const PageId> pages{};
  // Where an open step writes a recurrent state.
  PageId next_state = kNoPage;
};

// One request's pages in one layer group, in both tiers. Its group and its request outlive it. All
// calls need the cache's lock, the destructor too.
class PageTable {
 public:
  PageTable() = default;
  PageTable(const PageTable&) = delete;
  PageTable& operator=(const PageTable&) = delete;
  virtual ~PageTable() = default;

  virtual PageRun run() const = 0;

  // Before it begins. Match holds what it can of the first `max_pages`, and returns a length that
  // no hit exceeds. CutMatch holds a hit of exactly `pages`, which the group can serve, and lets go
  // of the rest, but for what the device has of the first `reach >= pages`. It returns how many
  // leading pages of the hit need no load.
  virtual int64_t Match(int64_t max_pages) = 0;
  virtual int64_t CutMatch(int64_t pages, int64_t reach) = 0;
  // The request counts the hit as computed, and no more than that stays held.
  virtual void Begin() = 0;
  // A table that shares the pages. `request` is a copy of this one's.
  virtual std::unique_ptr<PageTable> Fork(const Request& request) = 0;
  // Backs up what is due, and tells the stores of the request. The eviction policies learn from
  // requests, and a request's forks are one, so they are told only if `is_last_fork`.
  virtual void End(bool is_last_fork) = 0;

  // A step of `tokens` more. Plan is followed by Take or, if `step` acquired nothing, by Undo.
  virtual void PlanStep(int64_t tokens, StepPages& step) = 0;
  virtual void TakeStep(int64_t tokens, StepPages& step) = 0;
  virtual void UndoStep() = 0;
  // `end` is behind all that the step has queued. By Commit the request counts its tokens, and the
  // pages that are due join `backup`.
  virtual void CommitStep(int64_t tokens, const FencePtr& end, BackupBatch& backup) = 0;
  virtual void AbandonStep(const FencePtr& end) = 0;

  // Whether it has what a roll-back to `tokens` needs. Trim follows the request after one.
  virtual absl::Status CheckRollBack(int64_t tokens) const = 0;
  virtual void Trim() = 0;

  // Suspension, in parts, so that all groups do it or none. After an error of the second, in any
  // group, those that have done it cancel.
  virtual absl::Status CheckRoomToSuspend() = 0;
  virtual absl::Status BackUpToSuspend() = 0;
  virtual void CancelSuspension() = 0;
  virtual void Suspend() = 0;
};

}  // namespace kvtier::internal
