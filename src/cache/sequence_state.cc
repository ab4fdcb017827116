#include "cache/sequence_state.h"

#include <algorithm>
#include <utility>

#include "cache/backup_batch.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

template <typename T>
void Cut(std::vector<T>& list, int64_t size) {
  if (size < std::ssize(list)) list.resize(size);
}

}  // namespace

SequenceState::SequenceState(std::shared_ptr<CacheState> owner, RequestScope request_scope)
    : cache(std::move(owner)),
      scope(std::move(request_scope)),
      hasher(cache->hasher),
      epoch(cache->epoch) {}

SequenceState::~SequenceState() {
  const std::lock_guard lock(cache->mutex);
  if (place_) {
    PublishAlone(/*is_last_chance=*/true);
    cache->sequences.erase(*place_);
    // The policies learn from requests, and a request's forks are one.
    if (--*family_size_ == 0 && !stale()) {
      if (resident()) cache->host.Attach(host, absl::MakeSpan(keys).subspan(0, device.size()));
      cache->device.table().Use(device);
      cache->host.table().Use(host);
    }
    if (cache->storage && !stale()) cache->storage->Refresh(host);
  }
  DropPages(0);
  LetGo(cache->host, host, 0);
  cache->host.allocator().Release(parked).IgnoreError();
}

void SequenceState::LetGo(CacheTier& tier, Chain& chain, int64_t keep) const {
  if (stale()) {
    tier.Discard(chain, keep);
  } else {
    tier.Shrink(chain, keep);
  }
}

bool SequenceState::IsPrivate(int64_t page) const {
  return page >= std::ssize(device) || cache->device.table()[device[page]].page != pages[page];
}

void SequenceState::Match(int64_t max_pages) {
  const auto wanted = absl::MakeConstSpan(keys).first(max_pages);
  cache->device.Attach(device, wanted);
  cache->host.Attach(host, wanted);
  CutMatch(max_pages);
}

void SequenceState::CutMatch(int64_t max_pages) {
  LetGo(cache->device, device, max_pages);
  LetGo(cache->host, host, max_pages);
  computed = std::max(device.size(), host.size()) * cache->page_size;
  hit.device_tokens = device.size() * cache->page_size;
  const int64_t fetched = std::min<int64_t>(fetched_end, std::ssize(host)) -
                          std::max<int64_t>(fetched_begin, std::ssize(device));
  hit.storage_tokens = std::max<int64_t>(0, fetched) * cache->page_size;
  hit.host_tokens = computed - hit.device_tokens - hit.storage_tokens;
}

void SequenceState::Begin() {
  CutMatch(matchable_pages());
  pages = cache->device.PagesOf(device);
  reused_pages_ = full_pages();
  family_size_ = std::make_shared<int64_t>(1);
  place_ = cache->sequences.insert(cache->sequences.end(), this);
  ++cache->requests;
  cache->input_tokens += std::ssize(tokens);
  cache->hits.device_tokens += hit.device_tokens;
  cache->hits.host_tokens += hit.host_tokens;
  cache->hits.storage_tokens += hit.storage_tokens;
}

absl::Status SequenceState::CheckNotInStep() const {
  if (!in_step) return absl::OkStatus();
  return absl::FailedPreconditionError("the sequence is in a step; commit or drop that first");
}

absl::Status SequenceState::Append(absl::Span<const Token> more) {
  const int64_t before = std::ssize(tokens);
  KVTIER_RETURN_IF_ERROR(CheckRange("the number of tokens", more.size(), 0, kMaxTokens - before));
  tokens.insert(tokens.end(), more.begin(), more.end());
  if (std::ssize(tokens) / cache->page_size == std::ssize(keys)) return absl::OkStatus();
  absl::Status status = hasher.Extend(tokens, scope, keys);
  if (!status.ok()) {
    Cut(tokens, before);
    Cut(keys, before / cache->page_size);
  }
  return status;
}

absl::Status SequenceState::Truncate(int64_t length) {
  KVTIER_RETURN_IF_ERROR(CheckRange("tokens", length, 0, kMaxTokens));
  KVTIER_RETURN_IF_ERROR(CheckNotInStep());
  Cut(tokens, length);
  Cut(keys, length / cache->page_size);
  if (length >= computed) return absl::OkStatus();

  computed = length;
  const int64_t keep = cache->PagesFor(computed);
  DropPages(keep);
  // A duplicate that is no longer full has nothing to do with its entry.
  if (keep > full_pages() && resident() && IsPrivate(keep - 1)) {
    LetGo(cache->device, device, full_pages());
  }
  const int64_t keep_parked = std::max<int64_t>(0, keep - std::ssize(host));
  if (keep_parked < std::ssize(parked)) {
    cache->host.allocator().Release(absl::MakeSpan(parked).subspan(keep_parked)).IgnoreError();
    parked.resize(keep_parked);
  }
  LetGo(cache->host, host, resident() ? full_pages() : keep);
  reused_pages_ = std::min(reused_pages_, full_pages());
  offered_pages_ = std::min(offered_pages_, full_pages());
  return absl::OkStatus();
}

absl::Status SequenceState::ForkInto(SequenceState& child) {
  KVTIER_RETURN_IF_ERROR(cache->monitor->status());
  KVTIER_RETURN_IF_ERROR(CheckNotInStep());
  if (suspended) return absl::FailedPreconditionError("the sequence is suspended; resume it first");
  // Publishing now ensures that no page becomes an entry while it has several owners.
  if (full_pages() > std::ssize(keys)) {
    return absl::FailedPreconditionError(absl::StrCat("the sequence has computed ", computed,
                                                      " tokens but knows only ", tokens.size(),
                                                      "; append their ids first"));
  }
  PublishAlone();

  child.hasher = hasher;
  child.epoch = epoch;
  child.tokens = tokens;
  child.keys = keys;
  child.computed = computed;
  child.hit = hit;
  child.pages = pages;
  child.device = cache->device.Share(device);
  child.host = cache->host.Share(host);
  child.last_use = last_use;
  child.has_run = has_run;
  child.reused_pages_ = reused_pages_;
  child.offered_pages_ = offered_pages_;
  child.first_duplicate_ = first_duplicate_;
  child.family_size_ = family_size_;
  ++*family_size_;
  child.place_ = cache->sequences.insert(cache->sequences.end(), &child);
  for (int64_t i = 0; i < std::ssize(pages); ++i) {
    if (IsPrivate(i)) cache->shared_pages.AddOwner(pages[i]);
  }
  return absl::OkStatus();
}

absl::Status SequenceState::Suspend() {
  KVTIER_RETURN_IF_ERROR(cache->monitor->status());
  KVTIER_RETURN_IF_ERROR(CheckNotInStep());
  if (resident()) {
    PublishAlone();
    const int64_t entries = std::min<int64_t>(std::ssize(device), full_pages());
    const auto entry_keys = absl::MakeConstSpan(keys).first(entries);
    const int64_t on_host = std::ssize(host);
    cache->host.Attach(host, entry_keys);
    BackupBatch backup(*cache);
    const int64_t needed = std::ssize(pages) - std::ssize(host);
    if (const int64_t room = backup.ProbeRoom(needed, &host); room < needed) {
      cache->host.Shrink(host, on_host);
      return absl::ResourceExhaustedError(
          absl::StrCat("suspending needs ", needed, " host pages, but ", room, " can be had"));
    }
    backup.FindRoom(needed, &host);
    backup.Add(host, entry_keys, device, /*may_displace=*/false);
    backup.Park(*this, entries);
    KVTIER_RETURN_IF_ERROR(backup.Start());
    // A fork may be left as the only owner of a page that is still being backed up.
    for (const PageId page : absl::MakeSpan(pages).subspan(entries)) {
      cache->shared_pages.AddFormerUse(page, parked_write);
    }
  }
  first_duplicate_.reset();
  DropPages(0);
  last_use = nullptr;
  has_run = false;
  suspended = true;
  return absl::OkStatus();
}

void SequenceState::Publish(std::optional<CacheTier::WriteId>& write, BackupBatch& backup,
                            bool is_last_chance) {
  if (stale() || !has_run) return;
  CacheTier& tier = cache->device;
  EntryTable& table = tier.table();
  const int64_t end = std::min<int64_t>(full_pages(), std::ssize(keys));
  if (std::ssize(device) < end && !write) write = tier.AddWrite({last_use, std::nullopt});

  std::vector<PageId> replaced;
  int64_t i = std::ssize(device);
  for (EntryId id = kNoEntry; i < end && (id = table.Find(keys[i])) != kNoEntry; ++i) {
    // Computed twice. This copy cannot move, so it takes the other's place unless that is in use.
    if (!table[id].held()) {
      replaced.push_back(std::exchange(table[id].page, pages[i]));
      table[id].note = *write;
    } else {
      first_duplicate_ = std::min(i, first_duplicate_.value_or(i));
    }
    tier.Link(device, id);
    reused_pages_ = i + 1;
  }
  if (!replaced.empty()) tier.allocator().Release(replaced).IgnoreError();
  if (i < end) {
    tier.Insert(device, absl::MakeSpan(keys).subspan(i, end - i),
                absl::MakeSpan(pages).subspan(i, end - i), *write);
  }

  const int64_t due = std::min(end, PagesDueForBackup());
  if (due <= (is_last_chance ? std::ssize(host) : offered_pages_)) return;
  const auto due_keys = absl::MakeConstSpan(keys).first(due);
  cache->host.Attach(host, due_keys);
  // Sequences that outgrow the host must not take turns at backing up all their pages again.
  backup.Add(host, due_keys, device, /*may_displace=*/std::ssize(host) >= offered_pages_);
  cache->dropped_backups += std::max<int64_t>(0, due - std::max(offered_pages_, std::ssize(host)));
  offered_pages_ = std::max(offered_pages_, due);
}

int64_t SequenceState::PagesDueForBackup() const {
  switch (cache->backup_policy) {
    case BackupPolicy::kWriteThrough:
      return full_pages();
    case BackupPolicy::kSelective:
      return reused_pages_;
    case BackupPolicy::kWriteBack:
      break;
  }
  return 0;
}

void SequenceState::PublishAlone(bool is_last_chance) {
  if (!cache->monitor->status().ok()) return;
  std::optional<CacheTier::WriteId> write;
  BackupBatch backup(*cache);
  Publish(write, backup, is_last_chance);
  backup.StartOrDrop();
}

void SequenceState::DropPages(int64_t keep) {
  if (keep < std::ssize(pages)) {
    std::vector<PageId> freed;
    for (int64_t i = keep; i < std::ssize(pages); ++i) {
      if (IsPrivate(i) && cache->shared_pages.RemoveOwner(pages[i], last_use)) {
        freed.push_back(pages[i]);
      }
    }
    PageAllocator& allocator = cache->device.allocator();
    allocator.NoteUse(absl::MakeSpan(pages).subspan(keep), last_use);
    allocator.Release(freed).IgnoreError();
    pages.resize(keep);
  }
  LetGo(cache->device, device, keep);
  MergeDuplicates(*cache);
}

void SequenceState::YieldHostPages() {
  if (resident()) LetGo(cache->host, host, 0);
}

void SequenceState::AdoptEntries() {
  if (!first_duplicate_) return;
  CacheTier& tier = cache->device;
  std::optional<CacheTier::WriteId> write;
  std::vector<PageId> replaced;
  for (int64_t i = std::ssize(device) - 1; i >= *first_duplicate_; --i) {
    EntryTable::Entry& entry = tier.table()[device[i]];
    if (!entry.held_once()) break;
    // Pages that wait to be loaded have no duplicates.
    if (i >= std::ssize(pages) || !IsPrivate(i) || cache->shared_pages.owners(pages[i]) > 1)
      continue;
    if (!write) write = tier.AddWrite({last_use, std::nullopt});
    cache->shared_pages.Forget(pages[i]);
    replaced.push_back(std::exchange(entry.page, pages[i]));
    entry.note = *write;
  }
  if (replaced.empty()) return;
  tier.allocator().Release(replaced).IgnoreError();
  const int64_t end = std::min(std::ssize(device), std::ssize(pages));
  while (*first_duplicate_ < end && !IsPrivate(*first_duplicate_)) ++*first_duplicate_;
  if (*first_duplicate_ >= end) first_duplicate_.reset();
}

void MergeDuplicates(CacheState& cache) {
  for (SequenceState* sequence : cache.sequences) sequence->AdoptEntries();
}

}  // namespace kvtier::internal
