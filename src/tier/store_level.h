#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "core/mutex.h"
#include "kvtier/page_key.h"
#include "kvtier/page_store.h"
#include "kvtier/tier_stats.h"
#include "storage/built_in_store.h"

namespace kvtier::internal {

// Where a tier's pages lie, each in one piece.
struct PageMemory {
  std::byte* base = nullptr;
  int64_t page_stride = 0;
  int64_t page_bytes = 0;
};

// A store, or one of a stack, with its own deadlines and health. Thread-safe, with a lock of its
// own. The calls that take keys block and may log, so they are made without the tier's lock.
class StoreLevel {
 public:
  using Keys = absl::Span<const PageKey>;
  using Results = std::vector<absl::Status>;

  // `store` outlives it. A cache's layer groups have the same keys, so in a store each key's last
  // byte is XORed with `group`.
  StoreLevel(PageStore& store, size_t place, PageMemory memory, absl::Duration timeout,
             int group = 0);

  // As PageStore's and BuiltInStore's. Claim takes a page that was listed but not delivered for
  // absent, and is Contains in a store that has no claims.
  Results Contains(Keys keys);
  Results Claim(Keys keys);
  void Unclaim(Keys keys);
  Results Get(Keys keys, absl::Span<const PageId> pages);
  Results Put(Keys keys, absl::Span<const PageId> pages);

  // All calls from now on share one more timeout.
  void Close();
  // That has passed.
  bool closed() const;

  bool read_only() const { return built_in_ != nullptr && built_in_->read_only(); }
  // Its last Put met an error.
  bool refuses_writes() const;
  // Its last look-up or Get timed out.
  bool silent() const;
  // Adds itself to the levels, and its latencies to the totals.
  void AddTo(StorageStats& stats) const;

 private:
  enum class Call { kRead, kWrite };

  absl::Time Deadline() const;
  absl::Span<std::byte> BytesOf(PageId page) const;
  void NoteHealth(Call call, const Results& results) ABSL_LOCKS_EXCLUDED(mutex_);

  PageStore& store_;
  // Null for a store of the engine's own.
  BuiltInStore* const built_in_;
  const std::string name_;
  const PageMemory memory_;
  const absl::Duration timeout_;
  const int group_;

  mutable Mutex mutex_;
  absl::Time closing_deadline_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  absl::StatusCode last_read_ ABSL_GUARDED_BY(mutex_) = absl::StatusCode::kOk;
  absl::StatusCode last_write_ ABSL_GUARDED_BY(mutex_) = absl::StatusCode::kOk;
  // The last Put filled the store.
  bool overflowed_ ABSL_GUARDED_BY(mutex_) = false;
  int64_t errors_ ABSL_GUARDED_BY(mutex_) = 0;
  std::string last_error_ ABSL_GUARDED_BY(mutex_);
  absl::Time quiet_until_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::flat_hash_set<PageKey> unreadable_ ABSL_GUARDED_BY(mutex_);
  LatencyHistogram put_latency_ ABSL_GUARDED_BY(mutex_);
  LatencyHistogram get_latency_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::internal
