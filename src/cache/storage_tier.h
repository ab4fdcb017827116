#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "cache/cache_tier.h"
#include "kvtier/kv_cache.h"

namespace kvtier::internal {

struct CacheState;

// One request's fetch. The cache's lock guards all but `keys`.
struct Fetch {
  explicit Fetch(std::vector<PageKey> wanted) : keys(std::move(wanted)) {}

  const std::vector<PageKey> keys;
  int64_t ticket = 0;
  // Holds what has come, until the fetch is stopped.
  Chain host;
  // The pages from storage lie in this range, and so many of them count against the quota.
  int64_t begin = 0;
  int64_t end = 0;
  int64_t pages = 0;
  bool stopped = false;
  bool done = false;
};

// Moves pages between the host tier and a PageStore, on threads of its own. They take the cache's
// lock to hold or add host entries, and never keep it across I/O or a wait for the device. They own
// no handle, so the cache is never destroyed on one of them.
//
// All calls but Create and the destructor need the cache's lock.
class StorageTier {
 public:
  static absl::StatusOr<std::unique_ptr<StorageTier>> Create(CacheState& cache,
                                                             const StorageOptions& options);
  // Gives the queued stores one more timeout.
  ~StorageTier();

  // Queues the host entries that `backup` fills. They are not held until their turn comes.
  void Store(absl::Span<const EntryId> entries, EventPtr backup);
  // A request has ended. Tells each level that its pages were used, so that none evicts a prefix
  // before its continuation, and stores those that it lacks. Skipped when the queue is long.
  void Refresh(const Chain& chain);

  std::shared_ptr<Fetch> StartFetch(std::vector<PageKey> keys);
  void Await(const Fetch& fetch, std::unique_lock<std::mutex>& lock, absl::Duration timeout);
  // Lets go of what has come. Pages that are being read are let go when the read ends.
  void Stop(Fetch& fetch);

  // Waits for the stores and fetches queued so far. False if they outlast `timeout`.
  bool Drain(std::unique_lock<std::mutex>& lock, absl::Duration timeout);
  const StorageStats& stats() const { return stats_; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct StoreJob {
    int64_t ticket = 0;
    std::vector<PageKey> keys;
    // Null for a refresh.
    EventPtr backup;
  };

  // The store, or one of a stack. Pages are fetched through the stack but stored level by level,
  // since a stack lists a page as soon as one level has it.
  struct Level {
    PageStore* store;
    // It refused the last page that it was given.
    bool failing = false;
  };

  // A page that some levels lack.
  struct Missing {
    PageKey key;
    // In its job.
    size_t position = 0;
    // By level.
    absl::InlinedVector<bool, 8> wanted;

    bool wanted_anywhere() const { return std::ranges::count(wanted, true) > 0; }
  };

  StorageTier(CacheState& cache, StorageOptions options, OwnedStream fetch_gate);

  int64_t TakeTicket();
  void ReturnTicket(int64_t ticket);
  absl::Time Deadline() const;
  absl::Span<std::byte> BytesOf(PageId page) const;
  // These two let go of the lock meanwhile.
  std::vector<absl::Status> Contains(PageStore& store, absl::Span<const PageKey> keys, Lock& lock);
  static absl::Status AwaitEvent(const EventPtr& event, Lock& lock);

  void Enqueue(absl::Span<const EntryId> entries, EventPtr backup);
  void ServeStores();
  void RunStore(const StoreJob& job, Lock& lock);
  void RunRefresh(const StoreJob& job, Lock& lock);
  // Stores the first page that each failing level wants. Unless it takes that, it wants no others.
  void ProbeFailingLevels(std::vector<Missing>& missing, Lock& lock);
  // From that position on, the level wants nothing.
  static void Withdraw(std::vector<Missing>& missing, size_t level, size_t from);
  std::vector<Missing> FindMissing(const StoreJob& job, Lock& lock);
  // Both return how many of `pages` they could not offer.
  int64_t StoreAll(absl::Span<const Missing> pages, Lock& lock);
  int64_t StoreBatch(absl::Span<const Missing> pages, Lock& lock);
  // Writes `entries[i]`, which is held and whole, to the levels that want `pages[i]`.
  void PutEverywhere(absl::Span<const Missing> pages, absl::Span<const EntryId> entries,
                     Lock& lock);
  std::vector<absl::Status> Put(Level& level, absl::Span<const PageStore::Write> writes,
                                Lock& lock);

  void ServeFetches();
  void RunFetch(Fetch& fetch, Lock& lock);
  // Extends the fetch towards `end`. False if it can go no further.
  bool FetchBatch(Fetch& fetch, int64_t end, Lock& lock);
  // How many of `keys`, from the first, have been read into `pages`.
  int64_t Read(absl::Span<const PageKey> keys, absl::Span<const PageId> pages, Lock& lock);

  CacheState& cache_;
  const StorageOptions options_;
  // Waits for the last uses of the host pages that a fetch is about to fill.
  const OwnedStream fetch_gate_;
  // The most pages in one Get or Put.
  const int64_t batch_pages_;

  std::vector<Level> levels_;
  std::deque<StoreJob> stores_;
  std::deque<std::shared_ptr<Fetch>> fetches_;
  // One for each job that is queued or running.
  std::set<int64_t> tickets_;
  int64_t next_ticket_ = 0;
  // Keys that the store listed but did not deliver. They are put again even if it still lists them.
  absl::flat_hash_set<PageKey> unreadable_;
  StorageStats stats_;
  // Finite once the cache is being destroyed.
  absl::Time closing_deadline_ = absl::InfiniteFuture();

  std::condition_variable store_queued_;
  std::condition_variable fetch_queued_;
  std::condition_variable job_ended_;
  std::vector<std::thread> threads_;
};

}  // namespace kvtier::internal
