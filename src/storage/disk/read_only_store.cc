#include "storage/disk/read_only_store.h"

#include <algorithm>
#include <chrono>

#include "absl/time/clock.h"
#include "core/log.h"
#include "core/mutex.h"
#include "core/status.h"
#include "storage/built_in_store.h"
#include "storage/disk/index_snapshot.h"
#include "storage/disk/queue_pool.h"

namespace kvtier::internal {
namespace {

using Clock = std::chrono::steady_clock;

// Between two looks at the directory lie at least this long, and this many times the last one's
// length.
constexpr Clock::duration kShortestRest = std::chrono::milliseconds(100);
constexpr int kRestPerWork = 20;

class ReadOnlyStore final : public BuiltInStore {
 public:
  ReadOnlyStore(DiskStoreOptions options, FileCalls calls)
      : options_(std::move(options)), calls_(std::move(calls)) {}

  absl::Status Open() { return Renew({}, absl::InfiniteFuture()); }

  std::string name() const override { return "file://" + options_.directory; }
  bool read_only() const override { return true; }

  std::vector<absl::Status> Claim(absl::Span<const std::string_view> keys, absl::Duration /*lease*/,
                                  absl::Time deadline) override {
    return Contains(keys, deadline);
  }
  void Unclaim(absl::Span<const std::string_view> /*keys*/, absl::Time /*deadline*/) override {}

 private:
  // After a failure the store is empty until the next look.
  absl::Status Renew(const IndexSnapshot& last, absl::Time deadline) {
    const Clock::time_point start = Clock::now();
    // By its path, since the directory may have been made anew.
    const absl::StatusOr<StoreDirectory> directory = StoreDirectory::Open(
        options_.directory, {.direct_io = options_.direct_io, .read_only = true}, calls_);
    absl::StatusOr<IndexSnapshot> next =
        directory.ok() ? last.Renewed(*directory, deadline) : directory.status();
    const Clock::time_point end = Clock::now();
    const MutexLock lock(mutex_);
    snapshot_ = next.value_or(IndexSnapshot());
    next_look_ = end + std::max(kShortestRest, kRestPerWork * (end - start));
    return next.status();
  }

  // One call renews it when that is due, in half of its time, and the others do not wait.
  IndexSnapshot Snapshot(absl::Time deadline) {
    const MutexLock lock(mutex_);
    if (Clock::now() < next_look_) return snapshot_;
    next_look_ = Clock::now() + std::chrono::minutes(10);  // Until Renew ends, or if it throws.
    const IndexSnapshot last = snapshot_;
    const bool was_failing = is_failing_;
    is_failing_ = Unlocked(mutex_, [&] {
      const absl::Time now = absl::Now();
      const absl::Status status = Renew(last, now + (deadline - now) / 2);
      if (!status.ok() && !was_failing) {
        Log(LogLevel::kWarning, absl::StrCat("cannot read the disk store ", options_.directory,
                                             ": ", status.message()));
      }
      return !status.ok();
    });
    return snapshot_;
  }

  void DoContains(absl::Span<const std::string_view> keys, absl::Time deadline,
                  absl::Span<absl::Status> results) override {
    const IndexSnapshot snapshot = Snapshot(deadline);
    const absl::Status absent = AbsentPage();
    for (size_t i = 0; i < keys.size(); ++i) {
      results[i] = snapshot.Find(keys[i]).segment != nullptr ? absl::OkStatus() : absent;
    }
  }

  void DoGet(absl::Span<const Read> reads, absl::Time deadline,
             absl::Span<absl::Status> results) override {
    const IndexSnapshot snapshot = Snapshot(deadline);
    std::vector<IndexSnapshot::Place> places(reads.size());
    const QueuePool::Lease queue(queues_);
    const auto finish_one = [&] {
      const auto [i, status] = queue->Finish();
      results[i] = status.ok() ? Check(reads[i], places[i]) : status;
      if (absl::IsDataLoss(status)) results[i] = DamagedPage();
    };
    for (size_t i = 0; i < reads.size(); ++i) {
      while (!queue->has_room()) finish_one();
      const IndexSnapshot::Place& place = places[i] = snapshot.Find(reads[i].key);
      if (absl::Now() >= deadline) {
        results[i] = TooLateForDisk();
      } else if (place.segment == nullptr) {
        results[i] = AbsentPage();
      } else if (place.segment->shape().page_bytes != reads[i].page.size()) {
        results[i] = PageOfOtherSize(place.segment->shape().page_bytes, reads[i].page.size());
      } else {
        queue->Start({i, /*write=*/false, place.segment, place.cell, reads[i].page});
      }
    }
    while (!queue->empty()) finish_one();
  }

  // The writer may reuse the cell at any time, so what was read counts only if the cell's header,
  // read after it, has this key and this checksum.
  static absl::Status Check(const Read& read, const IndexSnapshot::Place& place) {
    KVTIER_ASSIGN_OR_RETURN(const EncodedHeader header, place.segment->ReadHeader(place.cell));
    return CheckRecord(header, read.page, read.key).ok() ? absl::OkStatus() : AbsentPage();
  }

  void DoPut(absl::Span<const Write> /*writes*/, absl::Time /*deadline*/,
             absl::Span<absl::Status> results) override {
    Refuse(results);
  }

  void DoErase(absl::Span<const std::string_view> /*keys*/, absl::Time /*deadline*/,
               absl::Span<absl::Status> results) override {
    Refuse(results);
  }

  void Refuse(absl::Span<absl::Status> results) const {
    std::ranges::fill(results, absl::FailedPreconditionError(absl::StrCat(
                                   "the disk store ", options_.directory, " is read-only")));
  }

  const DiskStoreOptions options_;
  const FileCalls calls_;
  QueuePool queues_{options_.io_uring};
  Mutex mutex_;
  IndexSnapshot snapshot_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point next_look_ ABSL_GUARDED_BY(mutex_);
  bool is_failing_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

absl::StatusOr<std::shared_ptr<PageStore>> OpenReadOnlyStore(const DiskStoreOptions& options,
                                                             FileCalls calls) {
  auto store = std::make_shared<ReadOnlyStore>(options, std::move(calls));
  KVTIER_RETURN_IF_ERROR(store->Open());
  return store;
}

}  // namespace kvtier::internal
