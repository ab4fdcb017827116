#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "absl/time/time.h"
#include "core/backlog.h"
#include "core/mutex.h"
#include "tier/page_tier.h"
#include "tier/store_level.h"
#include "tier/write_order.h"

namespace kvtier::internal {

// The pages that wait for one level, and the threads that write them. Whatever waits shares the
// next call, so the store's bandwidth sets the pace and not its distance. A page is held only
// during its own Put, and is dropped if the tier has lost it by then.
//
// The constructor, Start and the destructor are called without the tier's lock. The threads never
// keep it across a call to the store or a wait for a fence.
class WriteQueue {
 public:
  struct Limits {
    int64_t queued_pages;
    // Of one call.
    int64_t batch_pages;
    // What all calls may hold, ancestors included. One order may always be written.
    int64_t held_pages;
    int calls;
  };

  WriteQueue(Mutex& mutex, PageTier& tier, StoreLevel& level, Limits limits)
      : mutex_(mutex), tier_(tier), level_(level), limits_(limits) {}
  // Goes on until nothing waits, or the level has closed.
  ~WriteQueue();
  // Throws std::system_error.
  void Start();

  // Writes the pages that the level lacks. Those for which the queue has no room are dropped.
  void Store(std::shared_ptr<WriteOrder> order);
  // Once all that was queued before has been stored, tells the level that the pages were used, so
  // that it evicts no prefix before its continuation, and writes those that it lacks.
  void Refresh(std::shared_ptr<WriteOrder> order);
  // Whether work that can be left out would keep half of the queue free.
  bool HasSpareRoom(int64_t pages) const;

  // Those that are being written too.
  int64_t queued_pages() const;
  // Refused or dropped so far.
  int64_t unstored_pages() const;

  // These need no lock. The end of the stores queued so far, and that of all work.
  const StoreLevel& level() const { return level_; }
  FencePtr StoresSoFar() const { return stores_backlog_.SoFar(); }
  void CollectEnds(FenceSet& ends) const;

 private:
  // An order at this level. It has ended once none of its pages is left.
  struct Job {
    std::shared_ptr<WriteOrder> order;
    Backlog::Ticket ticket;
    // It waits for this: a store for its backup, and a refresh for the stores before it.
    FencePtr after;
    absl::Time queued = absl::Now();
    // Its extent counts as held while there are any.
    int64_t pages_in_batches = 0;
  };
  struct Page {
    std::shared_ptr<Job> job;
    int64_t index;

    const PageKey& key() const { return job->order->keys()[index]; }
  };
  // In the order of a call: what the store should keep longest comes first. That is the newest job,
  // and in each job the first page. A line is served from its back.
  using Line = std::deque<Page>;

  static std::vector<PageKey> KeysOf(const Line& pages);

  void Report(WriteOrder& order, int64_t page, WriteOutcome outcome)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Serve();
  // False if there was nothing to do.
  bool Work() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // As many as a call and the limit on holds allow. Pass the result to EndBatch.
  Line BeginBatch(Line& line, bool must_take_some) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndBatch(const Line& batch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunStores(const Line& batch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunRefreshes() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RefreshPages(const Line& pages) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Both return whether the level took any.
  bool PutInBatches(Line pages) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Put(const Line& pages) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex& mutex_;
  PageTier& tier_ ABSL_GUARDED_BY(mutex_);
  StoreLevel& level_;
  const Limits limits_;
  Backlog stores_backlog_{"stores or fetches"};
  Backlog refreshes_backlog_{"stores or fetches"};

  Line waiting_ ABSL_GUARDED_BY(mutex_);
  // Another writer has claimed them. They are looked up again, in case it fails.
  Line contested_ ABSL_GUARDED_BY(mutex_);
  absl::Time retry_at_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  // Oldest first.
  std::deque<std::shared_ptr<Job>> refreshes_ ABSL_GUARDED_BY(mutex_);
  int64_t queued_pages_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t unstored_pages_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t held_pages_ ABSL_GUARDED_BY(mutex_) = 0;
  // One thread at a time does each of these.
  bool awaiting_backup_ ABSL_GUARDED_BY(mutex_) = false;
  bool refreshing_ ABSL_GUARDED_BY(mutex_) = false;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;

  Condition changed_;
  // Only Start and the destructor touch it.
  std::vector<std::thread> threads_;
};

}  // namespace kvtier::internal
