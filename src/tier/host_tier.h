#pragma once

#include <deque>
#include <memory>

#include "absl/status/statusor.h"
#include "core/mutex.h"
#include "kvtier/storage_options.h"
#include "tier/page_tier.h"
#include "tier/spare_chains.h"
#include "tier/store_fetcher.h"
#include "tier/store_level.h"
#include "tier/store_writer.h"

namespace kvtier::internal {

// A tier in host memory, with the writer and the fetcher that move its pages to and from the
// stores. It knows no device and never calls its owner, but shares the owner's lock, so that a
// match sees all tiers at one moment. Its threads own nothing, so it is never destroyed on one.
//
// Create, Drain and the destructor are called without the lock. All other calls need it.
class HostTier {
 public:
  // The lock, the allocator, the feed and the memory outlive it. Without a store there is no
  // thread, and `memory` is not used.
  static absl::StatusOr<std::unique_ptr<HostTier>> Create(
      Mutex& mutex, EntryTable table, PageAllocator& allocator, EventFeed* feed, PageMemory memory,
      const StorageOptions& options, KeyOrigin keys = KeyOrigin::kHasher, int group = 0);
  // Gives the queued stores one more timeout.
  ~HostTier() { Close(); }
  // Starts that timeout now. May be repeated.
  void Close();

  PageTier& pages() {
    mutex_.AssertHeld();
    return pages_;
  }
  SpareChains& spares() {
    mutex_.AssertHeld();
    return spares_;
  }
  StoreWriter& writer() { return writer_; }
  StoreFetcher& fetcher() { return fetcher_; }

  // Waits for the stores and fetches queued so far.
  absl::Status Drain(absl::Duration timeout) const;
  StorageStats storage_stats() const;

 private:
  HostTier(Mutex& mutex, EntryTable table, PageAllocator& allocator, EventFeed* feed,
           PageMemory memory, const StorageOptions& options, KeyOrigin keys, int group);

  Mutex& mutex_;
  PageTier pages_ ABSL_GUARDED_BY(mutex_);
  SpareChains spares_ ABSL_GUARDED_BY(mutex_);
  const std::shared_ptr<PageStore> store_;
  // Nearest first. Fixed by the constructor.
  std::deque<StoreLevel> levels_;
  StoreWriter writer_;
  StoreFetcher fetcher_;
};

}  // namespace kvtier::internal
