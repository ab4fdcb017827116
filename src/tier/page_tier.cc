#include "tier/page_tier.h"

#include <algorithm>
#include <cassert>
#include <utility>

#include "core/status.h"

namespace kvtier::internal {

using Flag = EntryTable::Flag;
using State = EntryTable::State;

PageTier::PageTier(Tier name, EntryTable table, PageAllocator& allocator, EventFeed* feed,
                   KeyOrigin keys, int group)
    : name_(name),
      table_(std::move(table)),
      allocator_(allocator),
      feed_(feed != nullptr && feed->enabled() ? feed : nullptr),
      keys_(keys),
      group_(group) {}

int64_t PageTier::AvailableWithout(absl::Span<const EntryId> held) {
  for (const EntryId id : held) table_.Unhold(id);
  const int64_t pages = available();
  for (const EntryId id : held) table_.Hold(id);
  return pages;
}

TierStats PageTier::stats() const {
  return {.pages = pages(),
          .free_pages = unused(),
          .evictable_pages = table_.evictable() - table_.expired(),
          .cached_pages = table_.size() - table_.expired(),
          .evictions = table_.evictions()};
}

int64_t PageTier::CountRun(absl::Span<const PageKey> keys) const {
  std::vector<EntryId> found;
  table_.FindRun(keys, found);
  return std::ssize(found);
}

EntryId PageTier::FindPublished(const PageKey& key) const {
  const EntryId id = table_.Find(key);
  return id != kNoEntry && table_[id].published() ? id : kNoEntry;
}

std::vector<PageKey> PageTier::KeysOf(absl::Span<const EntryId> entries) const {
  std::vector<PageKey> keys(entries.size());
  for (size_t i = 0; i < entries.size(); ++i) keys[i] = table_[entries[i]].key();
  return keys;
}

std::vector<PageKey> PageTier::PublishedKeysOf(absl::Span<const EntryId> entries) const {
  std::vector<PageKey> keys;
  keys.reserve(entries.size());
  for (const EntryId id : entries) {
    if (table_[id].published()) keys.push_back(table_[id].key());
  }
  return keys;
}

std::vector<PageId> PageTier::PagesOf(absl::Span<const EntryId> entries) const {
  std::vector<PageId> pages(entries.size());
  for (size_t i = 0; i < entries.size(); ++i) pages[i] = table_[entries[i]].page();
  return pages;
}

void PageTier::CollectWrites(absl::Span<const EntryId> entries, FenceSet& writes) {
  if (entries.empty()) return;
  DropEndedWrites();
  if (writes_.empty()) return;
  for (const EntryId id : entries) {
    const WriteId index = table_[id].write() - first_write_;
    if (index < writes_.size()) writes.Add(writes_[index]);
  }
}

void PageTier::CollectUses(absl::Span<const PageId> pages, FenceSet& uses) const {
  allocator_.CollectUses(pages, uses);
}

void PageTier::NoteUse(absl::Span<const PageId> pages, const FencePtr& use) {
  allocator_.NoteUse(pages, use);
}

PageTier::WriteId PageTier::IdOf(const FencePtr& write) {
  if (!write) return first_write_ - 1;
  if (writes_.empty() || writes_.back() != write) {
    DropEndedWrites();
    writes_.push_back(write);
  }
  return first_write_ + writes_.size() - 1;
}

// A write that has failed stays, so that its readers learn of it.
void PageTier::DropEndedWrites() {
  for (; !writes_.empty() && writes_.front()->Reached().value_or(false); ++first_write_) {
    writes_.pop_front();
  }
}

void PageTier::MakeRoom(int64_t count, OnEvicted on_evicted) {
  for (; !vacated_.empty() && allocator_.free_pages() + table_.expired() < count;
       vacated_.pop_front()) {
    vacated_pages_ -= vacated_.front().size();
  }
  // Only the host's pages are moved by DMA in runs.
  const int64_t shortfall =
      table_.Shortfall(count, allocator_.free_pages(), /*keep_runs=*/name_ == Tier::kHost);
  const int64_t expired = std::min(shortfall, table_.expired());
  if (expired > 0) Remove(table_.RemoveExpired(expired));
  if (shortfall > expired) Evict(shortfall - expired, on_evicted);
}

absl::StatusOr<OwnedPages> PageTier::Take(int64_t count) {
  if (count == 0) return OwnedPages();
  KVTIER_ASSIGN_OR_RETURN(std::vector<PageId> pages, allocator_.Allocate(count));
  return OwnedPages(allocator_, std::move(pages));
}

void PageTier::Free(absl::Span<const PageId> pages, const FencePtr& last_use) {
  if (pages.empty()) return;
  [[maybe_unused]] const absl::Status freed = allocator_.Release(pages, last_use);
  assert(freed.ok());
}

void PageTier::Evict(int64_t count, OnEvicted on_evicted) {
  const std::vector<EntryId> victims = table_.Evict(count);
  on_evicted(victims);
  Remove(victims);
}

void PageTier::Vacate(int64_t count, OnEvicted on_evicted) {
  if (table_.expired() > 0) Remove(table_.RemoveExpired(table_.expired()));
  const std::vector<EntryId> victims = table_.Evict(count);
  on_evicted(victims);
  vacated_.emplace_back(allocator_, PagesOf(victims));
  vacated_pages_ += count;
  TellOfRemoval(victims);
}

void PageTier::Clear() {
  vacated_.clear();
  vacated_pages_ = 0;
  Remove(table_.Clear());
}

void PageTier::UseWindows(absl::Span<const uint64_t> digests, const EntryTable::Found& found,
                          int64_t window) {
  for (const EntryId id : found.entries) Hold(id);
  table_.UseWindows(digests, found, window);
  for (const EntryId id : found.entries) LetGo(id);
}

void PageTier::Discard(const PageKey& key) {
  const EntryId id = table_.Find(key);
  if (id == kNoEntry || table_[id].held()) return;
  table_.Erase(id);
  Remove({id});
}

void PageTier::Remove(absl::Span<const EntryId> removed) {
  Free(PagesOf(removed));
  TellOfRemoval(removed);
}

void PageTier::TellOfRemoval(absl::Span<const EntryId> removed) {
  for (const Watcher& watcher : on_removed_) watcher(removed);
  if (feed_ == nullptr) return;
  for (const EntryId id : removed) ReportRemoval(id);
}

void PageTier::BeginGeneration() {
  table_.BeginGeneration();
  has_unreported_expiry_ = true;
}

void PageTier::ReportExpired() {
  if (feed_ == nullptr || !std::exchange(has_unreported_expiry_, false)) return;
  for (const EntryId id : table_.ListExpired()) ReportRemoval(id);
}

void PageTier::ReportRemoval(EntryId id) {
  if (!table_[id].has(Flag::kAnnounced)) return;
  table_.ClearFlag(id, Flag::kAnnounced);
  // An expired entry's key is in use again if its weights version has come back.
  const EntryId heir = table_.generation() > 0 ? table_.Find(table_[id].key()) : kNoEntry;
  if (heir != kNoEntry && table_[heir].has(Flag::kAnnounced)) return;
  Report(CacheEvent::Kind::kRemoved, table_[id]);
}

void PageTier::ReplacePage(EntryId id, PageId page, const FencePtr& write) {
  Free({table_[id].page()});
  table_.SetNote(id, {page, IdOf(write)});
}

void PageTier::RemoveUseless(EntryId id, EntryId end) {
  const auto is_useless = [&](const Entry& entry) {
    return !entry.has_children() && (entry.state() == State::kAbandoned || table_.IsOld(entry));
  };
  std::vector<EntryId> removed;
  for (; id != end && is_useless(table_[id]); id = table_[id].parent()) {
    table_.Erase(id);
    removed.push_back(id);
  }
  if (!removed.empty()) Remove(removed);
  has_unreported_expiry_ |= id != end && table_.expired() > 0;
}

void PageTier::Link(EntryId previous, absl::Span<const EntryId> entries, int64_t generation) {
  for (const EntryId id : entries) {
    table_.Link(has_lone_entries() ? kNoEntry : std::exchange(previous, id), id, generation);
  }
}

void PageTier::Insert(EntryId parent, absl::Span<const PageKey> keys,
                      absl::Span<const PageId> pages, const FencePtr& write, int64_t generation,
                      std::vector<EntryId>& added) {
  const WriteId id = IdOf(write);
  if (has_lone_entries()) {
    for (size_t i = 0; i < keys.size(); ++i) {
      table_.Insert(kNoEntry, keys.subspan(i, 1), pages.subspan(i, 1), id, generation, added);
    }
  } else {
    table_.Insert(parent, keys, pages, id, generation, added);
  }
  for (const Watcher& watcher : on_inserted_) watcher(absl::MakeSpan(added).last(keys.size()));
}

void PageTier::Announce(absl::Span<const EntryId> entries, int64_t position) {
  if (feed_ == nullptr) return;
  for (const EntryId id : entries) {
    const Entry& entry = table_[id];
    const bool is_first = position++ == 0 || has_lone_entries();
    if (entry.has(Flag::kAnnounced)) continue;
    const bool follows = entry.parent() != kNoEntry && table_[entry.parent()].has(Flag::kAnnounced);
    if (!entry.published() && has_lone_entries()) continue;
    if (!entry.published() || !(is_first || follows)) return;
    table_.SetFlag(id, Flag::kAnnounced);
    Report(CacheEvent::Kind::kStored, entry);
  }
}

void PageTier::Report(CacheEvent::Kind kind, const Entry& entry) {
  CacheEvent event = {kind, name_, entry.key(), std::nullopt, group_};
  if (entry.parent() != kNoEntry) event.parent = table_[entry.parent()].key();
  feed_->Add(event);
}

void PageTier::Publish(absl::Span<const EntryId> reserved, const FencePtr& write) {
  const WriteId write_id = IdOf(write);
  for (const EntryId id : reserved) {
    assert(table_[id].state() == State::kReserved);
    table_.SetNote(id, {table_[id].page(), write_id});
    table_.SetState(id, State::kPublished);
    LetGo(id);
  }
}

void PageTier::Abandon(absl::Span<const EntryId> reserved) {
  for (const EntryId id : reserved) {
    assert(table_[id].state() == State::kReserved);
    table_.SetState(id, State::kAbandoned);
    LetGo(id);
  }
}

}  // namespace kvtier::internal
