#include "cache/full_table.h"

#include <algorithm>
#include <cassert>

#include "absl/container/inlined_vector.h"
#include "cache/demotion.h"

namespace kvtier::internal {

FullTable::FullTable(GroupTiers& group, const Request& request)
    : group_(group),
      request_(request),
      number_(group.host_tier().spares().NewNumber()),
      device_(group.device(), request.generation()),
      host_(group.host(), request.generation()),
      offer_(group.host_tier().spares(), host_, {SpareChains::Kind::kCopy, number_}),
      watch_(group.watches(), number_, [this] { AdoptEntries(); }) {}

FullTable::FullTable(const FullTable& parent, const Request& request)
    : FullTable(parent.group_, request) {
  assert(parent.begun_ && parent.parked_.size() == 0);
  pages_ = parent.pages_;
  device_ = parent.device_.Share();
  host_ = parent.host_.Share();
  last_use_ = parent.last_use_;
  begun_ = true;
  has_run_ = parent.has_run_;
  reused_pages_ = parent.reused_pages_;
  offered_pages_ = parent.offered_pages_;
  first_duplicate_ = parent.first_duplicate_;
  watch_.Set(parent.watch_.entry());
  for (int64_t i = 0; i < std::ssize(pages_); ++i) {
    if (IsPrivate(i)) group_.shared_pages().AddOwner(pages_[i]);
  }
  Settle();
}

FullTable::~FullTable() { DropPages(0); }

bool FullTable::IsPrivate(int64_t page) const {
  return page >= device_.end() || group_.device()[device_[page]].page() != pages_[page];
}

void FullTable::Settle() {
  assert(begun_ && device_.first() == 0 && device_.end() <= std::ssize(pages_));
  assert(resident() || host_.first() <= device_.end());
  assert(resident() ? parked_.size() == 0 : host_.end() + parked_.size() == request_.used_pages());
  assert(first_duplicate_.has_value() == watch_.entry().has_value());
  // The host's copies of what the device has are to be its first victims.
  if (resident() && group_.joint() != nullptr) host_.Cut(0);
  resident() ? offer_.Renew() : offer_.Withdraw();
}

void FullTable::AttachDevice(absl::Span<const PageKey> keys) {
  const EntryId held = device_.last();
  device_.Attach(keys);
  if (device_.last() != held) group_.watches().Wake(held);
}

void FullTable::CutDevice(int64_t end) { group_.watches().Wake(device_.Cut(end)); }

int64_t FullTable::Match(int64_t max_pages) {
  assert(!begun_);
  const auto wanted = request_.keys().first(max_pages);
  AttachDevice(wanted);
  host_ = Chain::Find(group_.host(), request_.generation(), wanted, device_.end());
  DemoteAhead(group_, request_.PagesFor(request_.known_tokens()) - device_.end());
  return std::max(device_.end(), host_.end());
}

int64_t FullTable::CutMatch(int64_t pages, int64_t reach) {
  assert(!begun_);
  CutDevice(reach);
  host_.Cut(pages);
  return std::min(pages, device_.end());
}

void FullTable::Begin() {
  CutDevice(request_.full_pages());
  pages_ = group_.device().PagesOf(device_.entries());
  reused_pages_ = request_.full_pages();
  begun_ = true;
  Settle();
}

std::unique_ptr<PageTable> FullTable::Fork(const Request& request) {
  // Publishing now ensures that no page becomes an entry while it has several owners.
  PublishAlone(/*is_last_chance=*/false);
  return std::unique_ptr<PageTable>(new FullTable(*this, request));
}

void FullTable::End(bool is_last_fork) {
  PublishAlone(/*is_last_chance=*/true);
  if (stale()) return;
  JointEvictor* const joint = group_.joint();
  if (is_last_fork) group_.device().Use(device_.entries());
  if (is_last_fork && joint != nullptr) {
    joint->Use(request_.keys().subspan(0, request_.full_pages()));
  } else if (is_last_fork) {
    const auto keys = request_.keys().subspan(0, resident() ? device_.end() : 0);
    host_.Attach(keys);
    if (resident() && (host_.first() > 0 || host_.end() < std::ssize(keys))) {
      group_.host().Use(Holds(group_.host(), keys).entries());
    } else {
      group_.host().Use(host_.entries());
    }
  }
  const int64_t stored = std::max(host_.end(), joint != nullptr ? reused_pages_ : offered_pages_);
  group_.host_tier().writer().Refresh(request_.keys().subspan(0, stored));
}

void FullTable::MakeEntries(int64_t end) {
  PageTier& tier = group_.device();
  const auto keys = request_.keys();
  const EntryId held = device_.last();
  int64_t i = device_.end();
  for (EntryId id = kNoEntry; i < end && (id = tier.FindPublished(keys[i])) != kNoEntry; ++i) {
    // Computed twice. This copy cannot move, so it takes the other's place unless that is in use.
    if (tier[id].held()) {
      first_duplicate_ = first_duplicate_.value_or(i);
      watch_.Set(id);
    } else {
      tier.ReplacePage(id, pages_[i], last_use_);
    }
    device_.Push(id);
    reused_pages_ = i + 1;
  }
  device_.Insert(keys.subspan(i, end - i), pages().subspan(i, end - i), last_use_);
  group_.watches().Wake(held);
}

void FullTable::Trim() {
  const int64_t keep = request_.used_pages();
  const int64_t full = request_.full_pages();
  DropPages(keep);
  // A duplicate that is no longer full has nothing to do with its entry.
  if (keep > full && resident() && IsPrivate(full) && device_.end() > full) {
    CutDevice(full);
    AdoptEntries();
  }
  parked_.Cut(std::max<int64_t>(0, keep - host_.end()));
  host_.Cut(resident() ? full : keep);
  reused_pages_ = std::min(reused_pages_, full);
  offered_pages_ = std::min(offered_pages_, full);
  Settle();
}

void FullTable::DropPages(int64_t keep) {
  if (keep >= std::ssize(pages_) && keep >= device_.end()) return;
  absl::InlinedVector<PageId, 4> freed;
  for (int64_t i = keep; i < std::ssize(pages_); ++i) {
    if (IsPrivate(i) && group_.shared_pages().RemoveOwner(pages_[i], last_use_)) {
      freed.push_back(pages_[i]);
    }
  }
  const auto dropped = pages().subspan(keep);
  if (freed.size() < dropped.size()) group_.device().NoteUse(dropped, last_use_);
  group_.device().Free(freed, last_use_);
  pages_.resize(keep);
  if (keep >= device_.end()) return group_.watches().Wake(kNoEntry);
  CutDevice(keep);
  AdoptEntries();
}

void FullTable::AdoptEntries() {
  if (!first_duplicate_) return;
  PageTier& tier = group_.device();
  std::optional<EntryId> blocker;
  int64_t i = device_.end() - 1;
  for (; i >= *first_duplicate_ && tier[device_[i]].held_once(); --i) {
    if (!IsPrivate(i)) continue;
    // A fork that has rolled back into the page owns it without the entry, so it may end unseen.
    if (group_.shared_pages().owners(pages_[i]) > 1) {
      blocker = kNoEntry;
      continue;
    }
    group_.shared_pages().Forget(pages_[i]);
    tier.ReplacePage(device_[i], pages_[i], last_use_);
  }
  while (*first_duplicate_ < device_.end() && !IsPrivate(*first_duplicate_)) ++*first_duplicate_;
  if (*first_duplicate_ >= device_.end()) {
    first_duplicate_.reset();
  } else if (!blocker) {
    blocker = device_[i];
  }
  watch_.Set(blocker);
}

}  // namespace kvtier::internal
