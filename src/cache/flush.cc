#include "cache/flush.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/time/clock.h"
#include "cache/backup_batch.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

// Device pages that follow each other in a request.
struct Path {
  std::vector<PageKey> keys;
  int64_t first = 0;
  std::optional<PageKey> parent;
};

// Every device entry once, each path after the one that has its parent.
std::vector<Path> ListPaths(const PageTier& device) {
  std::vector<Path> paths;
  absl::flat_hash_set<EntryId> seen;
  for (EntryId id : device.table().Leaves()) {
    Path& path = paths.emplace_back();
    for (; id != kNoEntry && seen.insert(id).second; id = device[id].parent()) {
      path.keys.push_back(device[id].key());
      path.first = device[id].depth();
    }
    std::ranges::reverse(path.keys);
    if (id != kNoEntry) path.parent = device[id].key();
  }
  return paths;
}

// One flush. It lives under the cache's lock. Pages that leave the device while it waits are the
// backup policy's business.
class Flusher {
 public:
  Flusher(CacheState& cache, absl::Time deadline)
      : cache_(cache),
        group_(cache.group()),
        generation_(group_.generation()),
        deadline_(deadline) {}

  absl::Status Run() {
    const std::vector<Path> paths = ListPaths(group_.device());
    const int64_t unstored_before = CountUnstored();
    KVTIER_RETURN_IF_ERROR(group_.host_tier().writer().enabled() ? ToStores(paths) : ToHost(paths));
    if (unplaced_ > 0) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the host has no room for ", unplaced_, " of the device's pages"));
    }
    const int64_t unstored = CountUnstored() - unstored_before;
    if (unstored == 0) return absl::OkStatus();
    std::string message = absl::StrCat(unstored, " pages were not stored");
    for (const StoreLevelStats& level : group_.host_tier().storage_stats().levels) {
      if (level.failing) absl::StrAppend(&message, "; ", level.name, ": ", level.last_error);
    }
    return absl::UnavailableError(message);
  }

 private:
  // All must fit at once.
  absl::Status ToHost(absl::Span<const Path> paths) {
    for (const Path& path : paths) BackUp({path.keys, path.first, path.parent, generation_});
    return EndRound();
  }

  // The host is only a passage, so the pages go in rounds. A prefix goes after its continuations,
  // so that a full store keeps it longer.
  absl::Status ToStores(absl::Span<const Path> paths) {
    std::vector<KeyRun> absent;
    for (auto path = paths.rbegin(); path != paths.rend(); ++path) {
      KVTIER_RETURN_IF_ERROR(StoreWhatTheHostHas(*path, absent));
    }
    KVTIER_RETURN_IF_ERROR(EndRound());
    for (const KeyRun& run : absent) {
      KVTIER_RETURN_IF_ERROR(FitInRound(std::ssize(run.keys)));
      BackUp(run);
    }
    return EndRound();
  }

  // Adds the rest of the path to `absent`, in runs that fit a round. They have no parent, since a
  // hold on that would keep all its ancestors.
  absl::Status StoreWhatTheHostHas(const Path& path, std::vector<KeyRun>& absent) {
    const absl::Span<const PageKey> keys = path.keys;
    const auto find = [&](int64_t i) { return group_.host().FindPublished(keys[i]); };
    for (int64_t end = std::ssize(keys), begin = end; end > 0; end = begin) {
      KVTIER_RETURN_IF_ERROR(FitInRound(0));
      const int64_t lowest = std::max<int64_t>(0, end - (round_pages() - in_round_));
      std::vector<EntryId> present;
      for (; begin > lowest && find(begin - 1) != kNoEntry; --begin) {
        present.push_back(find(begin - 1));
      }
      if (present.empty()) {
        while (begin > std::max<int64_t>(0, end - round_pages()) && find(begin - 1) == kNoEntry) {
          --begin;
        }
        absent.push_back({keys.subspan(begin, end - begin), path.first + begin, {}, generation_});
      }
      std::ranges::reverse(present);
      group_.host_tier().writer().Store(present, nullptr);
      in_round_ += std::ssize(present);
    }
    return absl::OkStatus();
  }

  void BackUp(KeyRun run) {
    if (generation_ != group_.generation()) return;
    std::vector<EntryId> sources;
    group_.device().table().FindRun(run.keys, sources);
    run.keys = run.keys.first(sources.size());
    if (!backup_) backup_.emplace(group_);
    const Claim& claim = backup_->Add(run, sources, BackupBatch::Displace::kSpares);
    group_.host().Use(claim.entries());
    unplaced_ += run.first + std::ssize(run.keys) - claim.end();
  }

  int64_t round_pages() const {
    const int64_t queue = group_.host_tier().writer().max_queued_pages();
    return std::max<int64_t>(1, std::min(group_.host().pages(), queue) / 2);
  }

  // Ends the round if it is full, or has no room for `pages`, which it then counts.
  absl::Status FitInRound(int64_t pages) {
    if (in_round_ + std::max<int64_t>(1, pages) > round_pages()) KVTIER_RETURN_IF_ERROR(EndRound());
    in_round_ += pages;
    return absl::OkStatus();
  }

  // What was backed up is held until it has been stored.
  absl::Status EndRound() {
    if (backup_) KVTIER_RETURN_IF_ERROR(backup_->Start().status());
    Mutex& mutex = cache_.mutex();
    mutex.AssertHeld();
    absl::Status status = Unlocked(mutex, [&] { return cache_.Drain(deadline_ - absl::Now()); });
    backup_.reset();
    in_round_ = 0;
    return status;
  }

  int64_t CountUnstored() const {
    const StorageStats stats = group_.host_tier().storage_stats();
    return stats.failed_stores + stats.dropped_stores;
  }

  CacheState& cache_;
  LayerGroup& group_;
  const int64_t generation_;
  const absl::Time deadline_;
  std::optional<BackupBatch> backup_;
  int64_t in_round_ = 0;
  int64_t unplaced_ = 0;
};

}  // namespace

absl::Status Flush(CacheState& cache, absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  // Pages that wait for a store must not lose their room. Without one, what a
  // flush changes does not depend on how far the transfers have got.
  KVTIER_RETURN_IF_ERROR(cache.group().host_tier().writer().enabled() ? cache.Drain(timeout)
                                                                      : cache.link().status());
  const MutexLock lock(cache.mutex());
  return Flusher(cache, deadline).Run();
}

}  // namespace kvtier::internal
