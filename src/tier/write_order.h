#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/types/span.h"
#include "core/fence.h"
#include "kvtier/page_key.h"
#include "kvtier/tier_stats.h"

namespace kvtier::internal {

// What became of a page at one level. Each is a bit.
enum WriteOutcome : uint8_t { kStored = 1, kRefused = 2, kDropped = 4 };

// What became of all the pages that were to be stored. The tier's lock guards it.
class WriteLedger {
 public:
  void Count(WriteOutcome outcome) {
    ++(outcome == kStored ? stored_ : outcome == kRefused ? refused_ : dropped_);
  }
  void AddTo(StorageStats& stats) const {
    stats.stored_pages += stored_;
    stats.failed_stores += refused_;
    stats.dropped_stores += dropped_;
  }

  // The keys that were dropped of late, and have not been backed up since.
  bool IsMissed(const PageKey& key) const { return !missed_.empty() && missed_.contains(key); }
  void AddMissed(const PageKey& key) {
    if (missed_.size() >= kMaxMissedKeys) missed_.clear();
    missed_.insert(key);
  }
  void RemoveMissed(absl::Span<const PageKey> keys) {
    for (size_t i = 0; i < keys.size() && !missed_.empty(); ++i) missed_.erase(keys[i]);
  }

 private:
  static constexpr size_t kMaxMissedKeys = 1 << 16;

  int64_t stored_ = 0;
  int64_t refused_ = 0;
  int64_t dropped_ = 0;
  absl::flat_hash_set<PageKey> missed_;
};

// Pages of one request, first to last, that one or more levels are to have. Only Report changes
// it, and needs the tier's lock.
class WriteOrder {
 public:
  // `extent` is how many pages a hold on them may keep, with their ancestors. `backup` fills them.
  // The outcomes in `uncounted` stay out of the ledger's totals.
  WriteOrder(WriteLedger& ledger, std::vector<PageKey> keys, int64_t extent, FencePtr backup,
             uint8_t uncounted)
      : ledger_(ledger),
        keys_(std::move(keys)),
        extent_(extent),
        backup_(std::move(backup)),
        uncounted_(uncounted),
        counted_(keys_.size(), uncounted) {}

  absl::Span<const PageKey> keys() const { return keys_; }
  int64_t size() const { return std::ssize(keys_); }
  int64_t extent() const { return extent_; }
  const FencePtr& backup() const { return backup_; }
  bool counts(WriteOutcome outcome) const { return (uncounted_ & outcome) == 0; }

  // Each outcome of a page counts once, however many levels report it.
  void Report(int64_t page, WriteOutcome outcome) {
    if (outcome == kDropped) ledger_.AddMissed(keys_[page]);
    if ((counted_[page] & outcome) == 0) ledger_.Count(outcome);
    counted_[page] |= outcome;
  }

 private:
  WriteLedger& ledger_;
  const std::vector<PageKey> keys_;
  const int64_t extent_;
  const FencePtr backup_;
  const uint8_t uncounted_;
  std::vector<uint8_t> counted_;
};

}  // namespace kvtier::internal
