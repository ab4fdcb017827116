#include "kvtier/page_index.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "core/mutex.h"
#include "core/status.h"
#include "tier/claim.h"
#include "tier/key_checks.h"
#include "tier/page_tier.h"

namespace kvtier {
namespace internal {

// A tier behind a lock. Its callers name their holds and reservations by key, one page at a time,
// so they are counted here and are no objects.
class PageIndexState {
 public:
  PageIndexState(EntryTable table, int64_t pages)
      : allocator_(0, pages),
        tier_(Tier::kHost, std::move(table), allocator_, nullptr, KeyOrigin::kCaller),
        holds_(pages) {}

  int64_t Lookup(absl::Span<const PageKey> keys) {
    const MutexLock lock(mutex_);
    return tier_.CountRun(keys);
  }

  std::vector<PageId> Hold(absl::Span<const PageKey> keys) {
    const MutexLock lock(mutex_);
    std::vector<EntryId> found;
    tier_.table().FindRun(keys, found);
    for (const EntryId id : found) {
      tier_.Hold(id);
      ++holds_[id];
    }
    return tier_.PagesOf(found);
  }

  absl::Status Release(absl::Span<const PageKey> keys) {
    const MutexLock lock(mutex_);
    const std::vector<EntryId> ids = tier_.table().FindAll(keys);
    for (size_t i = 0; i < ids.size(); ++i) {
      if (ids[i] == kNoEntry || holds_[ids[i]] == 0) {
        for (size_t j = 0; j < i; ++j) ++holds_[ids[j]];
        return BadKey(keys, i, "is not held");
      }
      --holds_[ids[i]];
    }
    for (const EntryId id : ids) tier_.LetGo(id);
    return absl::OkStatus();
  }

  absl::StatusOr<Reservation> Reserve(absl::Span<const PageKey> keys,
                                      const std::optional<PageKey>& parent) {
    const MutexLock lock(mutex_);
    KVTIER_RETURN_IF_ERROR(CheckAbsentAreDistinct(keys, tier_.table().FindAll(keys)));
    Reservation result;
    Claim claim = Claim::Reserve(
        tier_, {.keys = keys, .parent = parent}, [](int64_t) {},
        [&](absl::Span<const EntryId> victims) {
          mutex_.AssertHeld();
          result.evicted = tier_.PublishedKeysOf(victims);
        });
    result.pages = tier_.PagesOf(claim.entries());
    result.positions.assign(claim.positions().begin(), claim.positions().end());
    for (const int64_t position : result.positions) result.keys.push_back(keys[position]);
    result.unplaced = std::ssize(keys) - claim.end();
    std::move(claim).Detach();
    return result;
  }

  absl::Status EndReservations(absl::Span<const PageKey> keys, bool written) {
    const MutexLock lock(mutex_);
    const std::vector<EntryId> ids = tier_.table().FindAll(keys);
    absl::flat_hash_set<EntryId> seen;
    seen.reserve(ids.size());
    for (size_t i = 0; i < ids.size(); ++i) {
      if (ids[i] == kNoEntry || tier_[ids[i]].state() != EntryTable::State::kReserved ||
          !seen.insert(ids[i]).second) {
        return BadKey(keys, i, "is not reserved");
      }
    }
    written ? tier_.Publish(ids, nullptr) : tier_.Abandon(ids);
    return absl::OkStatus();
  }

  void Touch(absl::Span<const PageKey> keys) {
    const MutexLock lock(mutex_);
    const Holds present(tier_, keys);
    tier_.Use(present.entries());
  }

  void TouchGroups(absl::Span<const GroupKeys> groups) {
    const MutexLock lock(mutex_);
    const Holds present(tier_, groups);
    tier_.UseGroups(groups);
  }

  std::vector<PageKey> Evict(int64_t count) {
    const MutexLock lock(mutex_);
    std::vector<PageKey> keys;
    tier_.Evict(std::clamp<int64_t>(count, 0, tier_.table().evictable()),
                [&](absl::Span<const EntryId> victims) {
                  mutex_.AssertHeld();
                  keys = tier_.PublishedKeysOf(victims);
                });
    return keys;
  }

  TierStats stats() {
    const MutexLock lock(mutex_);
    return tier_.stats();
  }

 private:
  Mutex mutex_;
  PageAllocator allocator_;
  PageTier tier_ ABSL_GUARDED_BY(mutex_);
  // The caller's, by entry.
  std::vector<uint32_t> holds_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace internal

absl::StatusOr<PageIndex> PageIndex::Create(const PageIndexOptions& options) {
  KVTIER_ASSIGN_OR_RETURN(
      internal::EntryTable table,
      internal::EntryTable::Create(options.pages, options.page_size, options.eviction));
  return PageIndex(std::make_shared<internal::PageIndexState>(std::move(table), options.pages));
}

int64_t PageIndex::Lookup(absl::Span<const PageKey> keys) const { return impl_->Lookup(keys); }

std::vector<PageId> PageIndex::Hold(absl::Span<const PageKey> keys) const {
  return impl_->Hold(keys);
}

absl::Status PageIndex::Release(absl::Span<const PageKey> keys) const {
  return impl_->Release(keys);
}

absl::StatusOr<Reservation> PageIndex::Reserve(absl::Span<const PageKey> keys,
                                               const std::optional<PageKey>& parent) const {
  return impl_->Reserve(keys, parent);
}

absl::Status PageIndex::Publish(absl::Span<const PageKey> keys) const {
  return impl_->EndReservations(keys, /*written=*/true);
}

absl::Status PageIndex::Abandon(absl::Span<const PageKey> keys) const {
  return impl_->EndReservations(keys, /*written=*/false);
}

void PageIndex::Touch(absl::Span<const PageKey> keys) const { impl_->Touch(keys); }

absl::Status PageIndex::TouchGroups(absl::Span<const GroupKeys> groups) const {
  KVTIER_RETURN_IF_ERROR(internal::CheckGroups(groups));
  impl_->TouchGroups(groups);
  return absl::OkStatus();
}

std::vector<PageKey> PageIndex::Evict(int64_t count) const { return impl_->Evict(count); }

PageIndexStats PageIndex::stats() const {
  const TierStats stats = impl_->stats();
  return {stats.pages, stats.free_pages, stats.evictable_pages, stats.evictions};
}

}  // namespace kvtier
