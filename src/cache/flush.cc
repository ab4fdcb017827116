#include "cache/flush.h"

#include <algorithm>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/time/clock.h"
#include "cache/backup_batch.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

// Pages of a tier that follow each other in a request.
struct Path {
  std::vector<PageKey> keys;
  int64_t first = 0;
  std::optional<PageKey> parent;
};

// Every wanted entry of this generation once, each path after the one that has its parent.
std::vector<Path> ListPaths(const PageTier& tier,
                            absl::FunctionRef<bool(const PageTier::Entry&)> wanted) {
  std::vector<Path> paths;
  absl::flat_hash_set<EntryId> seen;
  for (EntryId id : tier.table().ListCurrent()) {
    Path path;
    for (; id != kNoEntry && wanted(tier[id]) && seen.insert(id).second; id = tier[id].parent()) {
      path.keys.push_back(tier[id].key());
      path.first = tier[id].depth();
    }
    if (path.keys.empty()) continue;
    std::ranges::reverse(path.keys);
    if (id != kNoEntry) path.parent = tier[id].key();
    paths.push_back(std::move(path));
  }
  return paths;
}

// One flush. It lives under the cache's lock. Pages that leave the device while it waits are the
// backup policy's business.
class Flusher {
 public:
  Flusher(CacheState& cache, GroupTiers& group, absl::Duration timeout, int64_t groups_left)
      : cache_(cache),
        group_(group),
        writer_(group_.host_tier().writer()),
        generation_(group_.generation()),
        halfway_(absl::Now() + timeout / (2 * groups_left)),
        deadline_(absl::Now() + timeout) {}

  absl::Status Run() {
    KVTIER_RETURN_IF_ERROR(cache_.link().status());
    const std::vector<Path> paths = ListPaths(group_.device(), [](const auto&) { return true; });
    KVTIER_RETURN_IF_ERROR(writer_.enabled() ? ToStores(paths) : ToHost(paths));
    if (unplaced_ == 0) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrCat("the host has no room for ", unplaced_,
                                                     " of the device's pages", group_.InGroup()));
  }

 private:
  // All must fit at once. What it changes does not depend on how far the transfers have got.
  absl::Status ToHost(absl::Span<const Path> paths) {
    for (const Path& path : paths) BackUp({path.keys, path.first, path.parent, generation_});
    if (backup_) KVTIER_RETURN_IF_ERROR(backup_->Start().status());
    backup_.reset();
    return WithoutLock([&] { return cache_.link().monitor().Drain(deadline_ - absl::Now()); });
  }

  // The host is only a passage, so the pages go in rounds. A prefix goes after its continuations,
  // so that a full store keeps it longer.
  absl::Status ToStores(absl::Span<const Path> paths) {
    for (const Path& path : paths) unsent_ += std::ssize(path.keys);
    before_ = group_.host_tier().storage_stats().levels;
    // Pages that wait for a store must not lose their room.
    KVTIER_RETURN_IF_ERROR(EndRound());
    before_ = group_.host_tier().storage_stats().levels;
    const int64_t room = group_.host_tier().spares().Probe(group_.host().pages());
    round_pages_ = std::max<int64_t>(1, std::min(room, writer_.max_queued_pages()) / 2);

    std::vector<KeyRun> absent;
    KVTIER_RETURN_IF_ERROR(RetryWhatOnlyTheHostHas());
    for (auto path = paths.rbegin(); path != paths.rend(); ++path) {
      KVTIER_RETURN_IF_ERROR(StoreWhatTheHostHas(*path, absent));
    }
    KVTIER_RETURN_IF_ERROR(EndRound());
    for (const KeyRun& run : absent) {
      KVTIER_RETURN_IF_ERROR(FitInRound(std::ssize(run.keys)));
      unsent_ -= std::ssize(run.keys);
      BackUp(run);
    }
    KVTIER_RETURN_IF_ERROR(EndRound(/*is_last=*/true));
    const std::string losses = ListLosses(/*with_waiting=*/false);
    if (losses.empty()) return absl::OkStatus();
    return absl::UnavailableError("not every store has every page" + losses);
  }

  // Those of its pages that a store refused, or that were dropped on their way.
  absl::Status RetryWhatOnlyTheHostHas() {
    const std::vector<Path> paths = ListPaths(group_.host(), [&](const PageTier::Entry& entry) {
      return entry.has(EntryTable::Flag::kUnstored) &&
             group_.device().FindPublished(entry.key()) == kNoEntry;
    });
    for (const Path& path : paths) unsent_ += std::ssize(path.keys);
    std::vector<KeyRun> evicted_meanwhile;
    for (auto path = paths.rbegin(); path != paths.rend(); ++path) {
      KVTIER_RETURN_IF_ERROR(StoreWhatTheHostHas(*path, evicted_meanwhile));
    }
    return absl::OkStatus();
  }

  // Adds the rest of the path to `absent`, in runs that fit a round. They have no parent, since a
  // hold on that would keep all its ancestors.
  absl::Status StoreWhatTheHostHas(const Path& path, std::vector<KeyRun>& absent) {
    const absl::Span<const PageKey> keys = path.keys;
    const auto find = [&](int64_t i) { return group_.host().FindPublished(keys[i]); };
    for (int64_t end = std::ssize(keys), begin = end; end > 0; end = begin) {
      KVTIER_RETURN_IF_ERROR(FitInRound(0));
      const int64_t lowest = std::max<int64_t>(0, end - (round_pages_ - in_round_));
      std::vector<EntryId> present;
      for (; begin > lowest && find(begin - 1) != kNoEntry; --begin) {
        present.push_back(find(begin - 1));
      }
      if (present.empty()) {
        while (begin > std::max<int64_t>(0, end - round_pages_) && find(begin - 1) == kNoEntry) {
          --begin;
        }
        absent.push_back({keys.subspan(begin, end - begin), path.first + begin, {}, generation_});
      }
      std::ranges::reverse(present);
      writer_.Store(present, nullptr);
      in_round_ += std::ssize(present);
      unsent_ -= std::ssize(present);
    }
    return absl::OkStatus();
  }

  void BackUp(KeyRun run) {
    if (generation_ != group_.generation()) return;
    std::vector<EntryId> sources;
    group_.device().table().FindRun(run.keys, sources);
    run.keys = run.keys.first(sources.size());
    if (!backup_) backup_.emplace(group_);
    const Claim& claim = backup_->Add(run, sources, BackupBatch::Displace::kCopy);
    group_.host().Use(claim.entries());
    unplaced_ += run.first + std::ssize(run.keys) - claim.end();
  }

  // Ends the round if it is full, or has no room for `pages`, which it then counts.
  absl::Status FitInRound(int64_t pages) {
    if (in_round_ + std::max<int64_t>(1, pages) > round_pages_) KVTIER_RETURN_IF_ERROR(EndRound());
    in_round_ += pages;
    return absl::OkStatus();
  }

  // What was backed up is held until it has been stored. A slow store of a stack gets half of the
  // time, and then the others go on without it.
  absl::Status EndRound(bool is_last = false) {
    if (backup_) KVTIER_RETURN_IF_ERROR(backup_->Start().status());
    const bool in_time =
        WithoutLock([&] { return writer_.AwaitStores(is_last ? deadline_ : halfway_, deadline_); });
    backup_.reset();
    in_round_ = 0;
    if (in_time) return cache_.link().status();
    return absl::DeadlineExceededError(absl::StrCat("the time ran out with ", unsent_,
                                                    " pages yet to be offered to the stores",
                                                    ListLosses(/*with_waiting=*/true)));
  }

  template <typename Wait>
  std::invoke_result_t<Wait> WithoutLock(Wait wait) const {
    Mutex& mutex = cache_.mutex();
    mutex.AssertHeld();
    return Unlocked(mutex, wait);
  }

  // A store that it does not name has taken all that it was offered.
  std::string ListLosses(bool with_waiting) const {
    std::string text;
    const std::vector<StoreLevelStats> levels = group_.host_tier().storage_stats().levels;
    for (size_t i = 0; i < levels.size(); ++i) {
      const StoreLevelStats& level = levels[i];
      const int64_t lacking = level.unstored_pages - before_[i].unstored_pages +
                              (with_waiting ? level.queued_pages : 0);
      if (lacking == 0) continue;
      absl::StrAppend(
          &text, "; ", level.name, " lacks ", lacking, " pages: ",
          level.errors > before_[i].errors ? level.last_error : "it is too slow or too small");
    }
    return text;
  }

  CacheState& cache_;
  GroupTiers& group_;
  StoreWriter& writer_;
  const int64_t generation_;
  const absl::Time halfway_;
  const absl::Time deadline_;
  std::optional<BackupBatch> backup_;
  std::vector<StoreLevelStats> before_;
  int64_t unsent_ = 0;
  int64_t round_pages_ = 1;
  int64_t in_round_ = 0;
  int64_t unplaced_ = 0;
};

}  // namespace

absl::Status Flush(CacheState& cache, absl::Duration timeout) {
  const MutexLock lock(cache.mutex());
  const absl::Time start = absl::Now();
  absl::Status status;
  // A group that fails keeps no other from its turn, and a slow store leaves each some time.
  int64_t left = std::ssize(cache.groups());
  for (const auto& group : cache.groups()) {
    status.Update(Flusher(cache, *group, timeout - (absl::Now() - start), left--).Run());
  }
  return status;
}

}  // namespace kvtier::internal
