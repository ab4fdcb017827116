#include "core/page_allocator.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

// A failed device runs nothing more, so its events count as ended.
bool HasEnded(const EventPtr& event) { return event->Reached().value_or(true); }

}  // namespace

PageAllocator::PageAllocator(PageId begin, PageId end)
    : begin_(begin), free_(begin, end), allocated_(end), tickets_(end) {}

int64_t PageAllocator::free_pages() const {
  std::lock_guard lock(mutex_);
  return free_.size();
}

absl::StatusOr<std::vector<PageId>> PageAllocator::Allocate(int64_t count, Stream stream) {
  if (count < 0) return InvalidArgument("count is ", count, "; it must not be negative");
  std::lock_guard lock(mutex_);
  if (count > free_.size()) {
    return absl::ResourceExhaustedError(absl::StrCat("count is ", count, ", but ", free_.size(),
                                                     " of ", tickets_.size(), " pages are free"));
  }
  std::vector<PageId> pages = free_.Take(count);
  if (absl::Status status = WaitForUses(pages, stream); !status.ok()) {
    free_.Give(pages);
    return status;
  }
  // The tickets stay: an owner may free its pages behind a use that is not ordered after `stream`.
  for (PageId page : pages) allocated_[page] = true;
  return pages;
}

void PageAllocator::NoteUse(absl::Span<const PageId> pages, const EventPtr& use) {
  std::lock_guard lock(mutex_);
  NoteUseLocked(pages, use);
}

absl::Status PageAllocator::Release(absl::Span<const PageId> pages, const EventPtr& last_use) {
  std::lock_guard lock(mutex_);
  for (size_t i = 0; i < pages.size(); ++i) {
    const PageId page = pages[i];
    const bool in_range = page >= begin_ && page < std::ssize(allocated_);
    if (in_range && allocated_[page]) {
      allocated_[page] = false;
      continue;
    }
    for (PageId earlier : pages.first(i)) allocated_[earlier] = true;
    if (in_range) return InvalidArgument("pages[", i, "] is ", page, ", which is already free");
    return CheckRange(absl::StrCat("pages[", i, "]"), page, begin_, std::ssize(allocated_) - 1);
  }
  NoteUseLocked(pages, last_use);
  free_.Give(pages);
  return absl::OkStatus();
}

void PageAllocator::NoteUseLocked(absl::Span<const PageId> pages, const EventPtr& use) {
  if (!use) return;
  DropEndedUses();
  // Pages that had the same uses before have the same uses after.
  absl::flat_hash_map<Ticket, Ticket> successors;
  Ticket before = std::numeric_limits<Ticket>::max();
  Ticket after = 0;
  for (PageId page : pages) {
    if (const Ticket ticket = tickets_[page] < first_ticket_ ? 0 : tickets_[page];
        ticket != before) {
      before = ticket;
      const auto [known, is_new] = successors.try_emplace(before, first_ticket_ + uses_.size());
      after = known->second;
      if (is_new) {
        std::vector<EventPtr> events = {use};
        if (before != 0) {
          for (const EventPtr& earlier : uses_[before - first_ticket_]) {
            if (earlier->stream_id() != use->stream_id()) {
              if (!HasEnded(earlier)) events.push_back(earlier);
            } else if (earlier->sequence() > use->sequence()) {
              events.front() = earlier;
            }
          }
        }
        uses_.push_back(std::move(events));
      }
    }
    tickets_[page] = after;
  }
}

void PageAllocator::DropEndedUses() {
  while (!uses_.empty() && std::all_of(uses_.front().begin(), uses_.front().end(), HasEnded)) {
    uses_.pop_front();
    ++first_ticket_;
  }
}

absl::Status PageAllocator::WaitForUses(absl::Span<const PageId> pages, Stream stream) {
  absl::flat_hash_set<const EventState*> awaited;
  Ticket previous = 0;
  for (PageId page : pages) {
    const Ticket ticket = tickets_[page];
    if (ticket == std::exchange(previous, ticket) || ticket < first_ticket_) continue;
    for (const EventPtr& event : uses_[ticket - first_ticket_]) {
      if (!awaited.insert(event.get()).second) continue;
      KVTIER_RETURN_IF_ERROR(event->backend().Wait(stream, event));
    }
  }
  return absl::OkStatus();
}

}  // namespace kvtier::internal
