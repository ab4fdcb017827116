#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "core/fence.h"
#include "core/mutex.h"
#include "core/run_list.h"

namespace kvtier::internal {

// Hands out page ids without waiting: a page can be had again as soon as it is freed, and its next
// owner orders its own work behind the page's last uses. Thread-safe.
class PageAllocator {
 public:
  // Pages `begin` to `end - 1` start free.
  PageAllocator(PageId begin, PageId end);

  // Those before `begin` too.
  int64_t pages() const { return end_; }
  int64_t free_pages() const;

  absl::StatusOr<std::vector<PageId>> Allocate(int64_t count);
  // Adds what must end before these allocated pages are written.
  void CollectUses(absl::Span<const PageId> pages, FenceSet& uses) const;
  // Adds `use` to what the next owner of these allocated pages waits for.
  void NoteUse(absl::Span<const PageId> pages, const FencePtr& use);
  // Frees all of `pages` or none, behind `last_use` and the uses noted.
  absl::Status Release(absl::Span<const PageId> pages, const FencePtr& last_use = nullptr);

 private:
  // Names a set of uses. Tickets below `first_ticket_` have ended, and their fences are dropped.
  using Ticket = uint64_t;

  void NoteUseLocked(absl::Span<const PageId> pages, const FencePtr& use)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DropEndedUses() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const PageId begin_;
  const PageId end_;
  mutable Mutex mutex_;
  RunList free_ ABSL_GUARDED_BY(mutex_);
  std::vector<bool> allocated_ ABSL_GUARDED_BY(mutex_);
  std::vector<Ticket> tickets_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::vector<FencePtr>> uses_ ABSL_GUARDED_BY(mutex_);
  Ticket first_ticket_ ABSL_GUARDED_BY(mutex_) = 1;
};

}  // namespace kvtier::internal
