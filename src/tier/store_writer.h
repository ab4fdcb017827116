#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "core/mutex.h"
#include "tier/write_order.h"
#include "tier/write_queue.h"

namespace kvtier::internal {

// Writes a tier's pages to each level that lacks them. Each level has a queue of its own, so none
// waits for another. With no level that takes writes it does nothing.
//
// The constructor, Start and the destructor are called without the tier's lock, and constants are
// read without it. Other calls need it unless they say otherwise.
class StoreWriter {
 public:
  // The tier and the levels outlive it.
  StoreWriter(Mutex& mutex, PageTier& tier, std::deque<StoreLevel>& levels,
              int64_t max_queued_pages, int64_t batch_pages);
  // Throws std::system_error.
  void Start();

  bool enabled() const { return enabled_; }
  int64_t max_queued_pages() const { return max_queued_pages_; }

  // Queues entries of one request, first to last, which `backup` fills. It holds none meanwhile.
  void Store(absl::Span<const EntryId> entries, const FencePtr& backup);
  // The same for entries that were read from level `source`, and the levels that are nearer.
  // Skipped for a level whose queue is long.
  void CopyNearer(absl::Span<const EntryId> entries, size_t source);
  // A request with these leading keys has ended: see WriteQueue::Refresh. Skipped likewise.
  void Refresh(absl::Span<const PageKey> keys);
  // A level lacks the page, and would take it if it were backed up again.
  bool IsMissed(const PageKey& key) const;

  // `stats` lists the levels.
  void AddTo(StorageStats& stats) const;

  // The rest is called without the lock. Adds the end of what has been queued so far.
  void CollectEnds(FenceSet& ends) const;
  // Waits for the stores queued so far at every level. From `impatient` on, one level that takes
  // its writes will do. False at `deadline`.
  bool AwaitStores(absl::Time impatient, absl::Time deadline) const;

 private:
  std::shared_ptr<WriteOrder> OrderFor(absl::Span<const EntryId> entries, const FencePtr& backup,
                                       uint8_t uncounted) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex& mutex_;
  PageTier& tier_ ABSL_GUARDED_BY(mutex_);
  const int64_t max_queued_pages_;
  const bool enabled_;
  WriteLedger ledger_ ABSL_GUARDED_BY(mutex_);
  // With the place of its level. Fixed by the constructor.
  std::vector<std::pair<size_t, std::unique_ptr<WriteQueue>>> queues_;
};

}  // namespace kvtier::internal
