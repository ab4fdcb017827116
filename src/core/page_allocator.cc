#include "core/page_allocator.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

// Work that has failed runs no further.
bool HasEnded(const FencePtr& use) { return use->Reached().value_or(true); }

}  // namespace

PageAllocator::PageAllocator(PageId begin, PageId end)
    : begin_(begin), end_(end), free_(begin, end), allocated_(end), tickets_(end) {}

int64_t PageAllocator::free_pages() const {
  const MutexLock lock(mutex_);
  return free_.size();
}

absl::StatusOr<std::vector<PageId>> PageAllocator::Allocate(int64_t count) {
  if (count < 0) return InvalidArgument("count is ", count, "; it must not be negative");
  const MutexLock lock(mutex_);
  if (count > free_.size()) {
    return absl::ResourceExhaustedError(absl::StrCat("count is ", count, ", but ", free_.size(),
                                                     " of ", tickets_.size(), " pages are free"));
  }
  std::vector<PageId> pages = free_.Take(count);
  // The tickets stay: an owner may free its pages behind a use that is not ordered after them.
  for (PageId page : pages) allocated_[page] = true;
  return pages;
}

void PageAllocator::CollectUses(absl::Span<const PageId> pages, FenceSet& uses) const {
  const MutexLock lock(mutex_);
  Ticket previous = 0;
  for (const PageId page : pages) {
    const Ticket ticket = tickets_[page];
    if (ticket == std::exchange(previous, ticket) || ticket < first_ticket_) continue;
    for (const FencePtr& use : uses_[ticket - first_ticket_]) uses.Add(use);
  }
}

void PageAllocator::NoteUse(absl::Span<const PageId> pages, const FencePtr& use) {
  const MutexLock lock(mutex_);
  NoteUseLocked(pages, use);
}

absl::Status PageAllocator::Release(absl::Span<const PageId> pages, const FencePtr& last_use) {
  const MutexLock lock(mutex_);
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

void PageAllocator::NoteUseLocked(absl::Span<const PageId> pages, const FencePtr& use) {
  if (!use || pages.empty()) return;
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
        std::vector<FencePtr> fences = {use};
        if (before != 0) {
          for (const FencePtr& earlier : uses_[before - first_ticket_]) {
            if (earlier->Follows(*use)) {
              fences.front() = earlier;
            } else if (!use->Follows(*earlier) && !HasEnded(earlier)) {
              fences.push_back(earlier);
            }
          }
        }
        uses_.push_back(std::move(fences));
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

}  // namespace kvtier::internal
