#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "core/run_list.h"
#include "runtime/backend.h"

namespace kvtier::internal {

// Hands out page ids in stream order: a page can be had again as soon as it is freed, and its next
// owner's stream waits for its last uses. Thread-safe.
class PageAllocator {
 public:
  // Pages `begin` to `end - 1` start free.
  PageAllocator(PageId begin, PageId end);

  int64_t free_pages() const;

  absl::StatusOr<std::vector<PageId>> Allocate(int64_t count, Stream stream);
  // Adds `use` to what the next owner of these allocated pages waits for. It may be null.
  void NoteUse(absl::Span<const PageId> pages, const EventPtr& use);
  // Frees all of `pages` or none, behind `last_use`, if any, and the uses noted.
  absl::Status Release(absl::Span<const PageId> pages, const EventPtr& last_use = nullptr);

 private:
  // Names a set of uses. Tickets below `first_ticket_` have ended, and their events are dropped.
  using Ticket = uint64_t;

  void NoteUseLocked(absl::Span<const PageId> pages, const EventPtr& use);
  void DropEndedUses();
  absl::Status WaitForUses(absl::Span<const PageId> pages, Stream stream);

  const PageId begin_;
  mutable std::mutex mutex_;
  RunList free_;
  std::vector<bool> allocated_;
  std::vector<Ticket> tickets_;
  std::deque<std::vector<EventPtr>> uses_;
  Ticket first_ticket_ = 1;
};

}  // namespace kvtier::internal
