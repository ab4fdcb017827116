#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/mutex.h"
#include "kvtier/host_cache_server.h"
#include "server/service/account.h"
#include "server/service/announcements.h"
#include "server/service/hit_estimator.h"
#include "server/service/leases.h"
#include "server/service/open_fetches.h"
#include "server/service/page_users.h"
#include "tier/host_tier.h"

namespace kvtier::internal {

// A host tier that several engines share, behind a lock. Each call takes the lock once.
// Thread-safe.
class ServedPool {
 public:
  struct Spec {
    PageIndexOptions index;
    PageMemory memory;
    std::shared_ptr<PageStore> store;
    // In pages: for each attachment, and for all leases.
    int64_t share;
    int64_t lease_quota;
  };

  // What one connection has in the pool. Only the pool looks inside.
  class Seat {
   public:
    Seat(Account& account, HostTier& tier, int64_t max_events)
        : account_(account), announcements_(tier.pages(), max_events), fetches_(tier.fetcher()) {}

   private:
    friend class ServedPool;

    Account& account_;
    Announcements announcements_;
    OpenFetches fetches_;
  };

  struct Held {
    std::vector<EntryId> entries;
    std::vector<PageId> pages;
  };

  static absl::StatusOr<std::shared_ptr<ServedPool>> Create(const Spec& spec);
  // Every seat has been left.
  ~ServedPool();

  // An attachment's account outlasts its seats, until it is closed. That returns whether it still
  // had pages.
  Seat& TakeSeat(const std::string& attachment, int64_t max_events);
  void LeaveSeat(const Seat& seat);
  bool CloseAccount(const std::string& attachment);
  int64_t PagesOf(const std::string& attachment);

  // As HostCache's.
  int64_t Lookup(absl::Span<const PageKey> keys);
  std::vector<uint8_t> LookupEach(absl::Span<const PageKey> keys);
  Held Hold(Seat& seat, const KeyList& list);
  absl::Status Release(Seat& seat, absl::Span<const EntryId> entries);
  absl::StatusOr<Reserved> Reserve(Seat& seat, const KeyList& list);
  absl::Status EndReservations(Seat& seat, absl::Span<const EntryId> entries, bool written);
  void Touch(Seat& seat, absl::Span<const PageKey> keys);
  absl::Status TouchGroups(Seat& seat, absl::Span<const GroupKeys> groups);
  absl::Status NoteOnDevice(Seat& seat, absl::Span<const PageKey> keys, int64_t count);
  int64_t Lease(const std::string& name, absl::Span<const PageKey> keys, absl::Duration time);
  CacheEvents TakeEvents(Seat& seat);

  // As OpenFetches'.
  absl::Status StartFetch(Seat& seat, int64_t number, const KeyList& list);
  void StopFetch(Seat& seat, int64_t number);
  std::vector<int64_t> RunningFetches(Seat& seat);

  // LookupEach, which counts as a use of what it finds.
  std::vector<uint8_t> Find(absl::Span<const PageKey> keys);
  // Makes misses of the keys. Flags those that stay, because they are in use.
  std::vector<uint8_t> Erase(absl::Span<const PageKey> keys);
  ClearedPages Clear();

  // Waits for the stores and fetches queued so far.
  absl::Status Drain(absl::Duration timeout) const { return tier_->Drain(timeout); }
  // `bytes` and `engines` are left 0.
  ServedPoolStatus status();
  StorageStats storage_stats();

 private:
  ServedPool(const Spec& spec, std::unique_ptr<HitEstimator> estimator, SurplusEvictor& evictor);

  PageTier& pages() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return tier_->pages(); }
  // Ends the leases and fetches whose time is over. No thread does that: it comes before whatever
  // may need their room.
  void Expire() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Tells the seat's router and the stores.
  void ReportUse(Seat& seat, absl::Span<const EntryId> entries)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These entries are no hits any more.
  void Retract(absl::Span<const EntryId> entries);
  std::vector<uint8_t> FlagPublished(absl::Span<const PageKey> keys)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int64_t page_bytes_;
  const int64_t share_;
  const std::unique_ptr<HitEstimator> estimator_;
  Mutex mutex_;
  PageAllocator allocator_;
  // By entry: an engine has written or held it since it came, so a hit on it is one in memory.
  std::vector<bool> known_ ABSL_GUARDED_BY(mutex_);
  PageUsers users_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Account> accounts_ ABSL_GUARDED_BY(mutex_);
  std::list<Seat> seats_ ABSL_GUARDED_BY(mutex_);
  std::optional<Leases> leases_ ABSL_GUARDED_BY(mutex_);
  absl::Time next_sweep_ ABSL_GUARDED_BY(mutex_);
  int64_t requested_pages_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t memory_hits_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t store_hits_ ABSL_GUARDED_BY(mutex_) = 0;
  // Fixed by Create. It goes first, since its threads report removals.
  std::unique_ptr<HostTier> tier_;
};

}  // namespace kvtier::internal
