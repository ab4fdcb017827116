#include "cache/page_table.h"

#include <algorithm>
#include <cassert>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "core/status.h"

namespace kvtier::internal {

using Displace = BackupBatch::Displace;

PageTable::PageTable(LayerGroup& group, const Request& request)
    : group_(group),
      request_(request),
      number_(group.host_tier().spares().NewNumber()),
      device_(group.device(), request.generation()),
      host_(group.host(), request.generation()),
      offer_(group.host_tier().spares(), host_, {SpareChains::Kind::kCopy, number_}),
      watch_(group.watches(), number_, [this] { AdoptEntries(); }) {}

PageTable::PageTable(const PageTable& parent, const Request& request)
    : PageTable(parent.group_, request) {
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

PageTable::~PageTable() { DropPages(0); }

bool PageTable::IsPrivate(int64_t page) const {
  return page >= device_.end() || group_.device()[device_[page]].page() != pages_[page];
}

bool PageTable::MayShareLastPage() const {
  return request_.ends_within_a_page() &&
         (device_.end() > request_.full_pages() || !group_.shared_pages().empty());
}

absl::Span<const PageKey> PageTable::keys_on_host() const {
  return request_.keys().first(std::min(host_.end(), request_.full_pages()));
}

void PageTable::Settle() {
  assert(begun_ && device_.first() == 0 && device_.end() <= std::ssize(pages_));
  assert(resident() || host_.first() <= device_.end());
  assert(resident() ? parked_.size() == 0 : host_.end() + parked_.size() == request_.used_pages());
  assert(first_duplicate_.has_value() == watch_.entry().has_value());
  resident() ? offer_.Renew() : offer_.Withdraw();
}

void PageTable::AttachDevice(absl::Span<const PageKey> keys) {
  const EntryId held = device_.last();
  device_.Attach(keys);
  if (device_.last() != held) group_.watches().Wake(held);
}

void PageTable::CutDevice(int64_t end) { group_.watches().Wake(device_.Cut(end)); }

void PageTable::Match(int64_t max_pages) {
  assert(!begun_);
  const auto wanted = request_.keys().first(max_pages);
  AttachDevice(wanted);
  host_ = Chain::Find(group_.host(), request_.generation(), wanted, device_.end());
}

void PageTable::CutMatch(int64_t max_pages) {
  assert(!begun_);
  CutDevice(max_pages);
  host_.Cut(max_pages);
}

void PageTable::Begin() {
  pages_ = group_.device().PagesOf(device_.entries());
  reused_pages_ = request_.full_pages();
  begun_ = true;
  Settle();
}

void PageTable::End(bool is_last_fork) {
  PublishAlone(/*is_last_chance=*/true);
  if (stale()) return;
  if (is_last_fork) {
    group_.device().Use(device_.entries());
    const auto keys = request_.keys().subspan(0, resident() ? device_.end() : 0);
    host_.Attach(keys);
    if (resident() && (host_.first() > 0 || host_.end() < std::ssize(keys))) {
      group_.host().Use(Holds(group_.host(), keys).entries());
    } else {
      group_.host().Use(host_.entries());
    }
  }
  group_.host_tier().writer().Refresh(
      request_.keys().subspan(0, std::max(host_.end(), offered_pages_)));
}

void PageTable::PlanStep(int64_t tokens, StepPages& step) {
  const int64_t room = request_.used_pages() * request_.page_size() - request_.computed();
  plan_ = {.device_end = device_.end(),
           .fresh_pages = tokens <= room ? 0 : request_.PagesFor(tokens - room)};
  if (!resident()) {
    PlanLoad(step);
  } else if (tokens > 0 && MayShareLastPage()) {
    PlanWriteToLastPage(step);
  }
  has_run_ ? step.Await(last_use_) : step.AwaitWrites(device_.entries());
  step.AskFresh(plan_.fresh_pages);
}

void PageTable::PlanLoad(StepPages& step) {
  const auto keys = keys_on_host();
  AttachDevice(keys);
  const auto entries = host_.From(device_.end());
  const size_t shared = keys.size() - device_.end();
  step.AskSharedLoad(entries.first(shared));
  step.AskLoad(entries.subspan(shared));
  step.AskLoad(parked_.ids(), parked_write_);
}

// Of the owners of a shared page, the last to write needs no copy.
void PageTable::PlanWriteToLastPage(StepPages& step) {
  const PageId page = pages_.back();
  if (IsPrivate(request_.full_pages())) {
    const SharedPages& shared = group_.shared_pages();
    if (const int owners = shared.owners(page); owners == 1 || step.CountWriter(page) == owners) {
      for (const FencePtr& use : shared.former_uses(page)) step.Await(use);
      return;
    }
  }
  plan_.copies_last_page = true;
  step.AskCopy(page, /*is_found=*/!has_run_);
}

void PageTable::TakeStep(int64_t tokens, StepPages& step) {
  if (!resident()) {
    TakeLoad(step);
  } else if (plan_.copies_last_page) {
    const int64_t last = request_.full_pages();
    if (IsPrivate(last)) group_.shared_pages().RemoveOwner(pages_[last], step.copy_end());
    pages_[last] = step.TakeCopy();
    CutDevice(last);
    AdoptEntries();
  } else if (tokens > 0 && MayShareLastPage()) {
    group_.shared_pages().Forget(pages_.back());
  }
  for (const PageId page : step.TakeFresh(plan_.fresh_pages)) pages_.push_back(page);
}

void PageTable::TakeLoad(StepPages& step) {
  const auto keys = keys_on_host();
  // Earlier rows may have brought some.
  AttachDevice(keys);
  const auto missing = keys.subspan(device_.end());
  device_.Insert(missing, step.TakeLoaded(std::ssize(missing)), step.load_end());
  for (const EntryId id : device_.From(std::ssize(pages_))) {
    pages_.push_back(group_.device()[id].page());
  }
  const auto own = step.TakeLoaded(request_.used_pages() - std::ssize(pages_));
  pages_.insert(pages_.end(), own.begin(), own.end());

  host_.Cut(std::ssize(keys));
  parked_ = OwnedPages();
  parked_write_ = nullptr;
  Settle();
}

void PageTable::EndStep(const FencePtr& end) {
  last_use_ = end;
  has_run_ = true;
}

void PageTable::Publish(BackupBatch& backup, bool is_last_chance) {
  const int64_t end = std::min(request_.full_pages(), std::ssize(request_.keys()));
  if (!has_run_ || stale()) return;
  if (device_.end() < end) MakeEntries(end);
  const int64_t due = std::min(end, PagesDueForBackup());
  const int64_t on_host = host_.first() == 0 ? host_.end() : 0;
  if (due > (is_last_chance ? on_host : offered_pages_)) OfferToHost(due, backup, is_last_chance);
}

void PageTable::PublishAlone(bool is_last_chance) {
  if (!group_.link().status().ok()) return;
  BackupBatch backup(group_);
  Publish(backup, is_last_chance);
  backup.StartOrDrop();
}

void PageTable::MakeEntries(int64_t end) {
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

int64_t PageTable::PagesDueForBackup() const {
  switch (group_.backup_policy()) {
    case BackupPolicy::kWriteThrough:
      return request_.full_pages();
    case BackupPolicy::kSelective:
      return reused_pages_;
    case BackupPolicy::kWriteBack:
      break;
  }
  return 0;
}

void PageTable::OfferToHost(int64_t end, BackupBatch& backup, bool is_last_chance) {
  const auto keys = request_.keys().first(end);
  if (host_.first() > 0 && (is_last_chance || !group_.backs_up_once())) {
    host_ = Chain::Find(group_.host(), request_.generation(), keys, /*elsewhere=*/0);
  }
  host_.Attach(keys);
  offer_.Renew();
  int64_t from = std::min(host_.end(), end);
  if (group_.backs_up_once()) {
    const auto has_gone_before = [&](int64_t page) {
      return group_.device()[device_[page]].has(EntryTable::Flag::kBackedUp) &&
             !group_.host_tier().writer().IsMissed(keys[page]);
    };
    if (!is_last_chance) from = std::max(from, offered_pages_);
    while (from < end && has_gone_before(from)) ++from;
  }
  if (from < end) {
    // Requests that outgrow the host must not take turns at backing up all their pages again.
    const Displace displace = from >= offered_pages_ ? Displace::kSpares : Displace::kNobody;
    const Claim& claim = backup.Add(KeyRun::Of(keys, from, end, request_.generation()),
                                    device_.From(from), displace, &offer_);
    group_.CountDroppedBackups(std::max<int64_t>(0, end - std::max(offered_pages_, claim.end())));
  }
  offered_pages_ = std::max(offered_pages_, end);
}

void PageTable::Trim() {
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

void PageTable::DropPages(int64_t keep) {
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

void PageTable::AdoptEntries() {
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

absl::Status PageTable::Suspend() {
  if (resident()) {
    PublishAlone();
    const int64_t entries = std::min(device_.end(), request_.full_pages());
    KVTIER_RETURN_IF_ERROR(BackUpForSuspension(entries, /*park_from=*/entries));
  } else if (host_.first() > 0) {
    KVTIER_RETURN_IF_ERROR(BackUpForSuspension(host_.first(), std::ssize(pages_)));
  }
  DropPages(0);
  last_use_ = nullptr;
  has_run_ = false;
  Settle();
  return absl::OkStatus();
}

absl::Status PageTable::BackUpForSuspension(int64_t entries, int64_t park_from) {
  const auto keys = request_.keys().first(entries);
  const auto to_park = pages().subspan(park_from);
  const Holds present(group_.host(), keys);
  const int64_t needed = entries - present.size() + std::ssize(to_park);
  SpareChains& spares = group_.host_tier().spares();
  if (const int64_t room = spares.Probe(needed); room < needed) {
    return absl::ResourceExhaustedError(
        absl::StrCat("suspending needs ", needed, " host pages, but ", room, " can be had"));
  }
  spares.GiveWay(needed, SpareChains::Kind::kPrefetch);

  BackupBatch backup(group_);
  const KeyRun run = KeyRun::Of(keys, 0, entries, request_.generation());
  if (backup.Add(run, device_.entries(), Displace::kNobody).end() < entries) {
    return absl::ResourceExhaustedError("another user of the host pool has taken its pages");
  }
  // A partial page is the request's own work, or an entry that it was rolled back into.
  FenceSet writes;
  writes.Add(last_use_);
  group_.device().CollectWrites(device_.From(park_from), writes);
  KVTIER_ASSIGN_OR_RETURN(OwnedPages parked, backup.Park(to_park, writes));
  KVTIER_ASSIGN_OR_RETURN(parked_write_, backup.Start());
  parked_ = std::move(parked);
  // A fork may be left as the only owner of a page that is still being backed up.
  for (const PageId page : to_park) group_.shared_pages().AddFormerUse(page, parked_write_);

  Chain whole = Chain::Find(group_.host(), request_.generation(), keys, /*elsewhere=*/0);
  if (!resident()) whole.Join(std::move(host_));
  host_ = std::move(whole);
  return absl::OkStatus();
}

}  // namespace kvtier::internal
