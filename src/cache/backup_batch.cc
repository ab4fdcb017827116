#include "cache/backup_batch.h"

#include <algorithm>
#include <deque>

#include "absl/container/flat_hash_set.h"
#include "absl/time/clock.h"
#include "cache/sequence_state.h"
#include "core/log.h"
#include "core/status.h"

namespace kvtier::internal {

int64_t BackupBatch::FindRoom(int64_t pages, const Chain* except) {
  const auto room = [&] { return cache_.host.available() - std::ssize(sources_); };
  for (SequenceState* sequence : cache_.sequences) {
    if (room() >= pages) break;
    if (&sequence->host != except) sequence->YieldHostPages();
  }
  return std::clamp<int64_t>(room(), 0, pages);
}

int64_t BackupBatch::ProbeRoom(int64_t pages, const Chain* except) {
  const auto room = [&] { return std::min(pages, cache_.host.available() - std::ssize(sources_)); };
  std::vector<EntryId> let_go;
  for (const SequenceState* sequence : cache_.sequences) {
    if (room() == pages) break;
    if (&sequence->host == except || sequence->host.empty() || !sequence->resident()) continue;
    cache_.host.table().Unhold(let_go.emplace_back(sequence->host.back()));
  }
  const int64_t found = room();
  for (const EntryId id : let_go) cache_.host.table().Hold(id);
  return found;
}

void BackupBatch::AddPiece(int64_t pages) {
  cache_.host.Free(cache_.host.EvictFor(std::ssize(sources_) + pages));
  pieces_.push_back(pages);
}

void BackupBatch::Add(Chain& host, absl::Span<const PageKey> keys,
                      absl::Span<const EntryId> sources, bool may_displace) {
  CacheTier& tier = cache_.host;
  const int64_t first = std::ssize(host);
  const int64_t missing = std::max<int64_t>(0, std::ssize(keys) - first);
  const int64_t count =
      may_displace ? FindRoom(missing, &host)
                   : std::clamp<int64_t>(tier.available() - std::ssize(sources_), 0, missing);
  if (count > 0) {
    AddPiece(count);
    cache_.device.CollectWrites(sources.subspan(first, count), source_writes_);
    const std::vector<PageId> pages = cache_.device.PagesOf(sources.subspan(first, count));
    sources_.insert(sources_.end(), pages.begin(), pages.end());
    tier.Reserve(host, keys.subspan(first, count));
    entries_.insert(entries_.end(), host.begin() + first, host.end());
  }
  if (host.empty()) return;
  tier.table().Hold(host.back());
  chains_.emplace_back(&host, host.back());
}

void BackupBatch::Park(SequenceState& sequence, int64_t first) {
  const auto pages = absl::MakeSpan(sequence.pages).subspan(first);
  if (pages.empty()) return;
  AddPiece(std::ssize(pages));
  sources_.insert(sources_.end(), pages.begin(), pages.end());
  // A partial page is the sequence's own work, or an entry that it was rolled back into.
  if (sequence.last_use) source_writes_.push_back({sequence.last_use, std::nullopt});
  cache_.device.CollectWrites(absl::MakeSpan(sequence.device).subspan(first), source_writes_);
  parking_ = &sequence;
}

absl::Status BackupBatch::Start() {
  absl::Status status = sources_.empty() ? absl::OkStatus() : Queue();
  EntryTable& table = cache_.host.table();
  for (const auto& [chain, end] : chains_) {
    if (!status.ok()) {
      const auto has_page = [&](EntryId id) { return table[id].page != kNoPage; };
      cache_.host.Shrink(*chain, std::count_if(chain->begin(), chain->end(), has_page));
    }
    table.Unhold(end);
  }
  if (!status.ok()) {
    for (auto id = entries_.rbegin(); id != entries_.rend(); ++id) table.Erase(*id);
  }
  return status;
}

void BackupBatch::StartOrDrop() {
  const absl::Status status = Start();
  if (status.ok()) return;
  cache_.dropped_backups += std::ssize(sources_);
  Log(LogLevel::kWarning,
      absl::StrCat("dropped a backup of ", sources_.size(), " pages: ", status.message()));
}

absl::StatusOr<Transfer> BackupBatch::AllocateAndBackUp(std::vector<PageId>& pages) {
  for (const Write& write : source_writes_) {
    KVTIER_RETURN_IF_ERROR(cache_.backend.Wait(cache_.backup_gate, write.end));
  }
  // Piece by piece, so that the single pages of a decode step fill holes and cut no long run.
  for (const int64_t count : pieces_) {
    KVTIER_ASSIGN_OR_RETURN(const std::vector<PageId> piece,
                            cache_.host.allocator().Allocate(count, cache_.backup_gate));
    pages.insert(pages.end(), piece.begin(), piece.end());
  }
  return cache_.engine.Backup(sources_, pages, cache_.backup_gate);
}

absl::Status BackupBatch::Queue() {
  const absl::Time queued = absl::Now();
  CacheTier& host = cache_.host;
  std::vector<PageId> pages;
  const absl::StatusOr<Transfer> backup = AllocateAndBackUp(pages);
  if (!backup.ok()) {
    host.allocator().Release(pages).IgnoreError();
    return backup.status();
  }
  cache_.monitor->Watch(*backup, Direction::kBackup, queued);

  // Later backups are in order anyway, but the host pool may outlive the cache.
  const EventPtr end = EndOf(*backup);
  cache_.device.allocator().NoteUse(sources_, end);
  host.allocator().NoteUse(pages, end);
  host.Fill(entries_, pages, host.AddWrite({end, std::nullopt}));
  if (cache_.storage) cache_.storage->Store(entries_, end);
  if (parking_ != nullptr) {
    parking_->parked.assign(pages.begin() + std::ssize(entries_), pages.end());
    parking_->parked_write = end;
  }
  return absl::OkStatus();
}

void WriteBack(CacheState& cache, absl::Span<const EntryId> victims) {
  const EntryTable& device = cache.device.table();
  BackupBatch backup(cache);
  std::deque<Chain> chains;
  absl::flat_hash_set<EntryId> unplaced;
  for (const EntryId victim : victims) {
    if (!unplaced.contains(victim)) {
      if (cache.host.table().Find(device[victim].key()) != kNoEntry) continue;
      std::vector<EntryId> path;
      for (EntryId id = victim; id != kNoEntry; id = device[id].parent()) path.push_back(id);
      std::reverse(path.begin(), path.end());
      std::vector<PageKey> keys;
      keys.reserve(path.size());
      for (const EntryId id : path) keys.push_back(device[id].key());

      Chain& chain = chains.emplace_back();
      cache.host.Attach(chain, keys);
      const size_t present = chain.size();
      backup.Add(chain, keys, path, /*may_displace=*/true);
      cache.host.table().Use(absl::MakeSpan(chain).subspan(present));
      unplaced.insert(path.begin() + std::ssize(chain), path.end());
    }
    if (unplaced.contains(victim)) ++cache.dropped_backups;
  }
  backup.StartOrDrop();
  for (Chain& chain : chains) cache.host.Shrink(chain, 0);
}

}  // namespace kvtier::internal
