#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/time/time.h"
#include "core/backlog.h"
#include "core/mutex.h"
#include "tier/fetch.h"
#include "tier/store_writer.h"

namespace kvtier::internal {

// Brings pages from the levels into a tier. Each level has a thread for look-ups and some for
// reads, and the fetches that wait share each call. One more thread decides who reads next:
// expedited fetches first, and then the oldest, each within what the older ones leave of the quota.
//
// All calls but the constructor, Start, SoFar and the destructor need the tier's lock. The threads
// never keep it across a call to a store or a wait for a fence.
class StoreFetcher {
 public:
  struct Limits {
    // What all fetches that are not expedited may hold of the pages that they read.
    int64_t quota;
    // Of one read.
    int64_t batch_pages;
    int reads_per_level;
    // A fetch that waits at the quota counts as done once no room has been made for so long.
    absl::Duration longest_pause;
  };
  using Handle = std::shared_ptr<const Fetch>;

  // What it is given outlives it, and every fetch is stopped before it is destroyed.
  StoreFetcher(Mutex& mutex, PageTier& tier, SpareChains& spares, std::deque<StoreLevel>& levels,
               StoreWriter& writer, Limits limits);
  ~StoreFetcher();
  // Throws std::system_error.
  void Start();

  // Fetches the pages of a request that follow those in memory. The first `elsewhere` are in
  // another tier. It is done at once if memory has all.
  Handle Begin(absl::Span<const PageKey> keys, int64_t generation, int64_t elsewhere,
               FetchOptions options = {});
  // Its request is being admitted: it goes first, has no quota and gives way to nobody.
  void Expedite(const Fetch& fetch);
  // Lets go of the lock meanwhile. False if it is not done in time.
  bool Await(const Fetch& fetch, absl::Duration timeout);
  // Lets go of what has come. What is being read is let go when the read ends. May be repeated.
  void Stop(const Fetch& fetch);

  // The end of the fetches so far, or of their way to the quota.
  FencePtr SoFar() const { return backlog_.SoFar(); }
  void AddTo(StorageStats& stats) const;

 private:
  struct Piece {
    std::shared_ptr<Fetch> fetch;
    OwnedPages pages;
  };
  // One call to Get.
  struct Read {
    Backlog::Ticket ticket;
    std::vector<Piece> pieces;
    std::vector<PageKey> keys;
    std::vector<PageId> pages;
    FenceSet last_uses;
    // Against the quota.
    int64_t charged_pages = 0;
  };
  // One level's work.
  struct Desk {
    std::deque<std::shared_ptr<Fetch>> look_ups;
    // Planned, and not begun.
    std::deque<Read> reads;
    // Planned or running.
    int busy_readers = 0;
    Condition look_up_queued;
    Condition read_queued;
  };

  // Has the plan made again. Fetches that it lets go on count as part of `cause`.
  void Replan(Backlog::Ticket cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // A fetch has given way.
  void NoteRoom();
  int64_t ChargedPages() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void ServePlans();
  void ReportChanges() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Both return when to plan again at the latest.
  absl::Time Plan(const Backlog::Ticket& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Time PauseAtQuota(Fetch& fetch, absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void PlanRead(const std::shared_ptr<Fetch>& fetch, size_t level, int64_t most)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ServeLookUps(size_t level);
  void ServeReads(size_t level);
  void EndRead(size_t level, Read read, absl::Span<const absl::Status> results)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex& mutex_;
  PageTier& tier_ ABSL_GUARDED_BY(mutex_);
  SpareChains& spares_ ABSL_GUARDED_BY(mutex_);
  std::deque<StoreLevel>& levels_;
  StoreWriter& writer_;
  const Limits limits_;
  Backlog backlog_{"stores or fetches"};

  // Those that were not done at once and have not been stopped, by number.
  std::map<int64_t, std::shared_ptr<Fetch>> fetches_ ABSL_GUARDED_BY(mutex_);
  std::deque<Desk> desks_ ABSL_GUARDED_BY(mutex_);
  // The first key of each piece that is being read. A fetch that wants it next waits for that.
  absl::flat_hash_set<PageKey> arriving_ ABSL_GUARDED_BY(mutex_);
  int64_t charged_in_reads_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time room_made_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  // Set while the plan is out of date.
  std::vector<Backlog::Ticket> causes_ ABSL_GUARDED_BY(mutex_);
  int64_t fetched_pages_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t failed_fetches_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;

  Condition plan_outdated_;
  Condition planned_;
  // Only Start and the destructor touch it.
  std::vector<std::thread> threads_;
};

}  // namespace kvtier::internal
