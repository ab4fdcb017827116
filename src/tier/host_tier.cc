#include "tier/host_tier.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "absl/time/clock.h"
#include "core/status.h"
#include "storage/stacked_store.h"

namespace kvtier::internal {
namespace {

// Enough to keep a disk or a server busy, and little enough for pages to arrive bit by bit.
constexpr int64_t kBatchBytes = 64 * kMiB;
constexpr int64_t kMaxBatchPages = 1024;
// A call holds its pages. They take at most this part of the tier.
constexpr int64_t kPagesPerBatchPage = 8;
constexpr int kMaxFetchThreads = 64;

int64_t BatchPages(int64_t pages, const PageMemory& memory) {
  const int64_t most = kBatchBytes / std::max<int64_t>(1, memory.page_bytes);
  return std::clamp<int64_t>(std::min(most, pages / kPagesPerBatchPage), 1, kMaxBatchPages);
}

absl::Status CheckOptions(const StorageOptions& options, int64_t pages, int64_t page_bytes) {
  KVTIER_RETURN_IF_ERROR(
      CheckRange("the size of a stored page", page_bytes, 1, PageStore::kMaxPageBytes));
  KVTIER_RETURN_IF_ERROR(CheckRange("storage.max_queued_pages", options.max_queued_pages, 0,
                                    EntryTable::kMaxCapacity));
  KVTIER_RETURN_IF_ERROR(
      CheckRange("storage.max_prefetch_pages", options.max_prefetch_pages, 0, pages));
  KVTIER_RETURN_IF_ERROR(
      CheckRange("storage.fetch_threads", options.fetch_threads, 1, kMaxFetchThreads));
  if (options.timeout > absl::ZeroDuration() && options.timeout <= absl::Hours(1)) {
    return absl::OkStatus();
  }
  return InvalidArgument("storage.timeout is ", absl::FormatDuration(options.timeout),
                         "; it must be positive and at most 1h");
}

std::deque<StoreLevel> MakeLevels(const StorageOptions& options, PageMemory memory, int group) {
  std::deque<StoreLevel> levels;
  if (!options.store) return levels;
  for (PageStore* store : LevelsOf(*options.store)) {
    levels.emplace_back(*store, levels.size(), memory, options.timeout, group);
  }
  return levels;
}

int64_t OrDefault(int64_t option, int64_t otherwise) { return option != 0 ? option : otherwise; }

}  // namespace

HostTier::HostTier(Mutex& mutex, EntryTable table, PageAllocator& allocator, EventFeed* feed,
                   PageMemory memory, const StorageOptions& options, KeyOrigin keys, int group)
    : mutex_(mutex),
      pages_(Tier::kHost, std::move(table), allocator, feed, keys, group),
      spares_(pages_),
      store_(options.store),
      levels_(MakeLevels(options, memory, group)),
      writer_(mutex, pages_, levels_, OrDefault(options.max_queued_pages, 2 * allocator.pages()),
              BatchPages(allocator.pages(), memory)),
      fetcher_(mutex, pages_, spares_, levels_, writer_,
               {.quota = OrDefault(options.max_prefetch_pages, (allocator.pages() + 1) / 2),
                .batch_pages = BatchPages(allocator.pages(), memory),
                .reads_per_level = options.fetch_threads,
                .longest_pause = options.timeout}) {}

absl::StatusOr<std::unique_ptr<HostTier>> HostTier::Create(Mutex& mutex, EntryTable table,
                                                           PageAllocator& allocator,
                                                           EventFeed* feed, PageMemory memory,
                                                           const StorageOptions& options,
                                                           KeyOrigin keys, int group) {
  if (options.store) {
    KVTIER_RETURN_IF_ERROR(CheckOptions(options, allocator.pages(), memory.page_bytes));
  }
  std::unique_ptr<HostTier> tier(
      new HostTier(mutex, std::move(table), allocator, feed, memory, options, keys, group));
  try {
    tier->writer_.Start();
    tier->fetcher_.Start();
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot start a thread: ", error.what()));
  }
  return tier;
}

void HostTier::Close() {
  for (StoreLevel& level : levels_) level.Close();
}

// A fetch may queue copies to nearer levels, so the writer comes second.
absl::Status HostTier::Drain(absl::Duration timeout) const {
  const absl::Time deadline = absl::Now() + timeout;
  KVTIER_RETURN_IF_ERROR(fetcher_.SoFar()->Await(timeout));
  FenceSet writes;
  writer_.CollectEnds(writes);
  return writes.Await(deadline - absl::Now());
}

StorageStats HostTier::storage_stats() const {
  StorageStats stats;
  for (const StoreLevel& level : levels_) level.AddTo(stats);
  writer_.AddTo(stats);
  fetcher_.AddTo(stats);
  return stats;
}

}  // namespace kvtier::internal
