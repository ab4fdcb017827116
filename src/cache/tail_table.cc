#include "cache/tail_table.h"

#include <algorithm>
#include <cassert>
#include <utility>

#include "absl/strings/str_cat.h"

namespace kvtier::internal {

TailTable::~TailTable() {
  EndInterimSnapshot(/*discard=*/false);
  KeepOnly(0, 0);
}

EntryId TailTable::HoldKey(PageTier& tier, const PageKey& key) {
  const EntryId id = tier.FindPublished(key);
  if (id == kNoEntry) return id;
  tier.Hold(id);
  tier.Link(kNoEntry, {id}, request_.generation());
  tier.Announce({id}, 0);
  return id;
}

void TailTable::AttachDevice(int64_t i) {
  const EntryId id = entries_[i].device = HoldKey(group_.device(), KeyOf(i));
  if (id != kNoEntry) pages_[i] = group_.device()[id].page();
}

void TailTable::InsertOnDevice(int64_t i, const FencePtr& write) {
  std::vector<EntryId> added;
  group_.device().Insert(kNoEntry, {KeyOf(i)}, {pages_[i]}, write, request_.generation(), added);
  group_.device().Announce(added, 0);
  entries_[i].device = added.front();
}

void TailTable::Push(PageId page) {
  pages_.push_back(page);
  entries_.emplace_back();
}

void TailTable::DropDevice(int64_t begin, int64_t end, const FencePtr& use) {
  if (begin >= end) return;
  PageTier& tier = group_.device();
  std::vector<PageId> freed;
  std::vector<PageId> in_use;
  std::vector<EntryId> held;
  for (int64_t i = begin; i < end; ++i) {
    const PageId page = std::exchange(pages_[i], kNoPage);
    if (page == kNoPage) continue;
    const EntryId id = std::exchange(entries_[i].device, kNoEntry);
    if (id != kNoEntry) held.push_back(id);
    const bool is_last = id == kNoEntry && group_.shared_pages().RemoveOwner(page, use);
    (is_last ? freed : in_use).push_back(page);
  }
  if (!in_use.empty()) tier.NoteUse(in_use, use);
  tier.Free(freed, use);
  for (const EntryId id : held) tier.LetGo(id);
}

void TailTable::DropHost(int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) {
    const EntryId id = std::exchange(entries_[i].host, kNoEntry);
    if (id != kNoEntry) group_.host().LetGo(id);
  }
}

void TailTable::KeepOnly(int64_t begin, int64_t end) {
  const int64_t to = std::clamp<int64_t>(end - first_, 0, size());
  const int64_t from = std::clamp<int64_t>(begin - first_, 0, to);
  for (const auto& [drop_from, drop_to] : {std::pair(to, size()), std::pair(int64_t{0}, from)}) {
    DropDevice(drop_from, drop_to, last_use_);
    DropHost(drop_from, drop_to);
    pages_.erase(pages_.begin() + drop_from, pages_.begin() + drop_to);
    entries_.erase(entries_.begin() + drop_from, entries_.begin() + drop_to);
  }
  first_ = pages_.empty() ? end : first_ + from;
}

int64_t TailTable::CutMatch(int64_t pages, int64_t reach) {
  // It is let go of last, so that the order of the device's candidates does not depend on the hit.
  const std::unique_ptr<Holds> former_reach = std::move(within_reach_);
  if (group_.has_store()) {
    within_reach_ = std::make_unique<Holds>(group_.device(), request_.keys().first(reach));
  }
  // Entries of an earlier weights version are found only while they stay held.
  TailTable former(group_, request_);
  former.pages_.swap(pages_);
  former.entries_.swap(entries_);
  first_ = group_.FirstPageOfHit(pages);
  for (int64_t i = 0; first_ + i < pages; ++i) {
    Push(kNoPage);
    AttachDevice(i);
    entries_[i].host = HoldKey(group_.host(), KeyOf(i));
    assert(pages_[i] != kNoPage || entries_[i].host != kNoEntry);
  }
  return first_ + (std::ranges::find(pages_, kNoPage) - pages_.begin());
}

void TailTable::Begin() {
  within_reach_.reset();
  for (int64_t i = 0; i < size(); ++i) {
    if (pages_[i] != kNoPage) DropHost(i, i + 1);
  }
}

std::unique_ptr<PageTable> TailTable::Fork(const Request& request) {
  assert(parked_.size() == 0);
  // No page becomes an entry while it has several owners, and any fork may end within this window.
  if (has_run_ && group_.link().status().ok()) {
    BackupBatch backup(group_);
    is_state() ? KeepSnapshot(request_.computed(), backup) : MakeEntries(0, size());
    backup.StartOrDrop();
  }
  auto child = std::make_unique<TailTable>(group_, request);
  child->first_ = first_;
  child->pages_ = pages_;
  child->entries_ = entries_;
  child->last_use_ = last_use_;
  child->has_run_ = has_run_;
  child->kept_pages_ = kept_pages_;
  for (int64_t i = 0; i < size(); ++i) {
    group_.device().Hold(entries_[i].device);
    group_.host().Hold(entries_[i].host);
    if (pages_[i] != kNoPage && entries_[i].device == kNoEntry) {
      group_.shared_pages().AddOwner(pages_[i]);
    }
  }
  // The fork may end with it.
  EndInterimSnapshot(/*discard=*/false);
  return child;
}

absl::Status TailTable::CheckRollBack(int64_t tokens) const {
  const int64_t needed = group_.spec().FirstPage(tokens);
  if (needed == request_.PagesFor(tokens) || (!is_state() && needed >= first_)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      absl::StrCat("cannot roll back from ", request_.computed(), " tokens to ", tokens, ": group ",
                   group_.index(), is_state() ? " is a recurrent state" : "'s window has moved on",
                   "; fork the sequence before tokens that may be rejected"));
}

void TailTable::Trim() {
  KeepOnly(0, request_.used_pages());
  if (parked_.size() > 0) parked_.Cut(std::ranges::count(entries_, kNoEntry, &Entries::host));
  kept_pages_ = std::min(kept_pages_, request_.full_pages());
  EndInterimSnapshot(/*discard=*/false);
}

}  // namespace kvtier::internal
