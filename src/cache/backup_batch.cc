#include "cache/backup_batch.h"

#include <algorithm>
#include <cassert>
#include <utility>

#include "core/log.h"
#include "core/status.h"

namespace kvtier::internal {

// Each addition takes its own pages, so that the single pages of a decode step fill holes and cut
// no long run.
const Claim& BackupBatch::Add(const KeyRun& run, absl::Span<const EntryId> sources,
                              Displace displace, SpareChains::Offer* holder) {
  assert(sources.size() >= run.keys.size());
  const auto make_room = [&](int64_t pages) {
    group_.host_tier().spares().GiveWay(pages, displace);
  };
  additions_.push_back({Claim::Reserve(group_.host(), run, make_room), holder});
  const Claim& claim = additions_.back().claim;
  for (const int64_t page : claim.positions()) sources_.push_back(sources[page - run.first]);
  return claim;
}

absl::StatusOr<OwnedPages> BackupBatch::Park(absl::Span<const PageId> sources,
                                             const FenceSet& writes) {
  assert(parked_from_.empty());
  if (sources.empty()) return OwnedPages();
  group_.host().MakeRoom(std::ssize(sources));
  KVTIER_ASSIGN_OR_RETURN(OwnedPages pages, group_.host().Take(std::ssize(sources)));
  parked_from_.assign(sources.begin(), sources.end());
  parked_to_.assign(pages.ids().begin(), pages.ids().end());
  for (const FencePtr& write : writes) waits_.Add(write);
  return pages;
}

absl::StatusOr<FencePtr> BackupBatch::Queue() {
  if (sources_.empty() && parked_from_.empty()) return FencePtr();
  PageTier& device = group_.device();
  PageTier& host = group_.host();
  std::vector<PageId> from = device.PagesOf(sources_);
  std::vector<PageId> to;
  to.reserve(from.size() + parked_to_.size());
  for (const Addition& addition : additions_) {
    for (const EntryId id : addition.claim.entries()) to.push_back(host[id].page());
  }
  from.insert(from.end(), parked_from_.begin(), parked_from_.end());
  to.insert(to.end(), parked_to_.begin(), parked_to_.end());
  device.CollectWrites(sources_, waits_);
  host.CollectUses(to, waits_);
  KVTIER_ASSIGN_OR_RETURN(FencePtr end, group_.link().Backup(group_.engine(), from, to, waits_));
  device.NoteUse(from, end);
  // Later backups are in order anyway, but fetches are not, and the pool may outlive the cache.
  host.NoteUse(to, end);
  return end;
}

absl::StatusOr<FencePtr> BackupBatch::Start() {
  absl::StatusOr<FencePtr> end = Queue();
  if (end.ok()) {
    if (group_.backs_up_once()) group_.device().MarkBackedUp(sources_);
    for (auto& [claim, holder] : additions_) {
      group_.host_tier().writer().Store(claim.entries(), *end);
      Chain chain = std::move(claim).Publish(*end);
      holder != nullptr ? holder->Join(std::move(chain)) : held_.push_back(std::move(chain));
    }
  }
  additions_.clear();
  return end;
}

void BackupBatch::StartOrDrop() {
  if (additions_.empty()) return;
  const absl::Status status = Start().status();
  if (status.ok()) return;
  group_.CountDroppedBackups(std::ssize(sources_));
  Log(LogLevel::kWarning,
      absl::StrCat("dropped a backup of ", sources_.size(), " pages: ", status.message()));
}

}  // namespace kvtier::internal
