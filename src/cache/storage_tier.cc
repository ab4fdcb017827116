#include "cache/storage_tier.h"

#include <algorithm>
#include <functional>
#include <system_error>
#include <utility>

#include "absl/time/clock.h"
#include "cache/backup_batch.h"
#include "cache/cache_state.h"
#include "cache/timing.h"
#include "core/log.h"
#include "core/status.h"
#include "storage/stacked_store.h"

namespace kvtier::internal {
namespace {

// Enough to keep a disk or a server busy, and little enough for pages to arrive bit by bit.
constexpr int64_t kBatchBytes = 64 * kMiB;
constexpr int64_t kMaxBatchPages = 1024;
// A batch holds its pages, and with them their ancestors. Its own take at most this part of the
// host pool.
constexpr int64_t kHostPagesPerBatchPage = 8;
constexpr int kMaxThreads = 64;
constexpr size_t kMaxUnreadableKeys = 4096;

int64_t BatchPages(const HostPool& host) {
  const int64_t pages =
      std::min(kBatchBytes / host.geometry().page_bytes(), host.pages() / kHostPagesPerBatchPage);
  return std::clamp<int64_t>(pages, 1, kMaxBatchPages);
}

absl::Status CheckOptions(const StorageOptions& options, const HostPool& host) {
  if (host.layout() != HostLayout::kPageMajor) {
    return InvalidArgument("the host pool's layout is ",
                           host.layout() ? HostLayoutName(*host.layout()) : "the engine's own",
                           "; a store needs page_major");
  }
  KVTIER_RETURN_IF_ERROR(CheckRange("the size of a stored page", host.geometry().page_bytes(), 1,
                                    PageStore::kMaxPageBytes));
  KVTIER_RETURN_IF_ERROR(CheckRange("storage.max_queued_pages", options.max_queued_pages, 0,
                                    EntryTable::kMaxCapacity));
  KVTIER_RETURN_IF_ERROR(
      CheckRange("storage.max_prefetch_pages", options.max_prefetch_pages, 0, host.pages()));
  KVTIER_RETURN_IF_ERROR(
      CheckRange("storage.fetch_threads", options.fetch_threads, 1, kMaxThreads));
  if (options.timeout > absl::ZeroDuration() && options.timeout <= absl::Hours(1)) {
    return absl::OkStatus();
  }
  return InvalidArgument("storage.timeout is ", absl::FormatDuration(options.timeout),
                         "; it must be positive and at most 1h");
}

// Lets go of a lock while it lives.
class Unlocked {
 public:
  explicit Unlocked(std::unique_lock<std::mutex>& lock) : lock_(lock) { lock_.unlock(); }
  ~Unlocked() { lock_.lock(); }

 private:
  std::unique_lock<std::mutex>& lock_;
};

std::string_view StoreKey(const PageKey& key) {
  return {reinterpret_cast<const char*>(key.bytes.data()), key.bytes.size()};
}

int64_t LeadingOk(absl::Span<const absl::Status> results) {
  return std::find_if_not(results.begin(), results.end(), std::mem_fn(&absl::Status::ok)) -
         results.begin();
}

}  // namespace

StorageTier::StorageTier(CacheState& cache, StorageOptions options, OwnedStream fetch_gate)
    : cache_(cache),
      options_(std::move(options)),
      fetch_gate_(std::move(fetch_gate)),
      batch_pages_(BatchPages(cache.engine.host_pool())) {
  for (PageStore* store : LevelsOf(*options_.store)) levels_.push_back({store});
}

absl::StatusOr<std::unique_ptr<StorageTier>> StorageTier::Create(CacheState& cache,
                                                                 const StorageOptions& options) {
  const HostPool& host = cache.engine.host_pool();
  KVTIER_RETURN_IF_ERROR(CheckOptions(options, host));
  StorageOptions full = options;
  if (full.max_queued_pages == 0) full.max_queued_pages = 2 * host.pages();
  if (full.max_prefetch_pages == 0) full.max_prefetch_pages = (host.pages() + 1) / 2;
  KVTIER_ASSIGN_OR_RETURN(OwnedStream gate,
                          cache.backend.CreateStream(StreamPriority::kNormal, "kvtier fetch gate"));
  std::unique_ptr<StorageTier> tier(new StorageTier(cache, std::move(full), std::move(gate)));
  try {
    // One thread stores, so that a refresh comes after the stores of its pages.
    tier->threads_.emplace_back(&StorageTier::ServeStores, tier.get());
    for (int i = 0; i < options.fetch_threads; ++i) {
      tier->threads_.emplace_back(&StorageTier::ServeFetches, tier.get());
    }
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot start a thread: ", error.what()));
  }
  return tier;
}

StorageTier::~StorageTier() {
  {
    const std::lock_guard lock(cache_.mutex);
    closing_deadline_ = absl::Now() + options_.timeout;
  }
  store_queued_.notify_all();
  fetch_queued_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

int64_t StorageTier::TakeTicket() { return *tickets_.insert(tickets_.end(), next_ticket_++); }

void StorageTier::ReturnTicket(int64_t ticket) {
  tickets_.erase(ticket);
  job_ended_.notify_all();
}

bool StorageTier::Drain(Lock& lock, absl::Duration timeout) {
  const int64_t end = next_ticket_;
  return WaitFor(job_ended_, lock, timeout,
                 [&] { return tickets_.empty() || *tickets_.begin() >= end; });
}

absl::Time StorageTier::Deadline() const {
  return std::min(absl::Now() + options_.timeout, closing_deadline_);
}

absl::Span<std::byte> StorageTier::BytesOf(PageId page) const {
  const HostPool& host = cache_.engine.host_pool();
  return {host.planes().front().At(page), static_cast<size_t>(host.geometry().page_bytes())};
}

std::vector<absl::Status> StorageTier::Contains(PageStore& store, absl::Span<const PageKey> keys,
                                                Lock& lock) {
  const absl::Time deadline = Deadline();
  const Unlocked unlocked(lock);
  std::vector<std::string_view> names(keys.size());
  std::transform(keys.begin(), keys.end(), names.begin(), StoreKey);
  return store.Contains(names, deadline);
}

absl::Status StorageTier::AwaitEvent(const EventPtr& event, Lock& lock) {
  if (!event) return absl::OkStatus();
  const Unlocked unlocked(lock);
  return event->Await(absl::InfiniteDuration());
}

void StorageTier::Store(absl::Span<const EntryId> entries, EventPtr backup) {
  const auto taken = entries.subspan(0, options_.max_queued_pages - stats_.queued_pages);
  stats_.dropped_stores += entries.size() - taken.size();
  Enqueue(taken, std::move(backup));
}

void StorageTier::Refresh(const Chain& chain) {
  if (stats_.queued_pages + std::ssize(chain) <= options_.max_queued_pages / 2) {
    Enqueue(chain, nullptr);
  }
}

void StorageTier::Enqueue(absl::Span<const EntryId> entries, EventPtr backup) {
  if (entries.empty()) return;
  StoreJob& job = stores_.emplace_back(StoreJob{TakeTicket(), {}, std::move(backup)});
  job.keys.reserve(entries.size());
  for (const EntryId id : entries) job.keys.push_back(cache_.host.table()[id].key());
  stats_.queued_pages += std::ssize(entries);
  store_queued_.notify_one();
}

void StorageTier::ServeStores() {
  Lock lock(cache_.mutex);
  for (;;) {
    store_queued_.wait(
        lock, [&] { return !stores_.empty() || closing_deadline_ != absl::InfiniteFuture(); });
    if (stores_.empty() || absl::Now() >= closing_deadline_) return;
    const StoreJob job = std::move(stores_.front());
    stores_.pop_front();
    if (job.backup) {
      RunStore(job, lock);
    } else {
      RunRefresh(job, lock);
    }
    stats_.queued_pages -= std::ssize(job.keys);
    ReturnTicket(job.ticket);
  }
}

void StorageTier::RunStore(const StoreJob& job, Lock& lock) {
  const bool whole = AwaitEvent(job.backup, lock).ok();
  const int64_t lost = whole ? StoreAll(FindMissing(job, lock), lock) : std::ssize(job.keys);
  stats_.dropped_stores += lost;
}

void StorageTier::RunRefresh(const StoreJob& job, Lock& lock) {
  const int64_t stored_before = stats_.stored_pages;
  std::vector<Missing> missing = FindMissing(job, lock);
  ProbeFailingLevels(missing, lock);
  StoreAll(missing, lock);
  if (stats_.stored_pages == stored_before) return;

  // What was written is newer than the pages before it, and may have pushed them out. A second
  // look-up mends the order, and each level gets back what it had before its first gap.
  std::vector<Missing> displaced = FindMissing(job, lock);
  for (size_t level = 0; level < levels_.size(); ++level) {
    const auto gap =
        std::ranges::find_if(missing, [&](const Missing& page) { return page.wanted[level]; });
    Withdraw(displaced, level, gap == missing.end() ? 0 : gap->position);
  }
  StoreAll(displaced, lock);
}

// A full store lacks the same pages at every refresh. Sending them all each time would keep new
// pages from the other levels. Without its first page the rest are of no use to it.
void StorageTier::ProbeFailingLevels(std::vector<Missing>& missing, Lock& lock) {
  for (Missing& page : missing) {
    bool is_probe = false;
    for (size_t level = 0; level < levels_.size(); ++level) {
      is_probe |= page.wanted[level] && levels_[level].failing;
    }
    if (!is_probe) continue;
    StoreBatch({&page, 1}, lock);
    for (size_t level = 0; level < levels_.size(); ++level) {
      const bool offered = std::exchange(page.wanted[level], false);
      if (offered && levels_[level].failing) Withdraw(missing, level, 0);
    }
  }
}

void StorageTier::Withdraw(std::vector<Missing>& missing, size_t level, size_t from) {
  for (Missing& page : missing) page.wanted[level] &= page.position < from;
}

// Even new pages are looked up: another rank or machine may have stored them.
std::vector<StorageTier::Missing> StorageTier::FindMissing(const StoreJob& job, Lock& lock) {
  std::vector<std::vector<absl::Status>> listed;
  listed.reserve(levels_.size());
  for (const Level& level : levels_) listed.push_back(Contains(*level.store, job.keys, lock));
  std::vector<Missing> missing;
  for (size_t i = 0; i < job.keys.size(); ++i) {
    Missing page{job.keys[i], i};
    for (const std::vector<absl::Status>& answers : listed) {
      // A new page is tried even if the look-up failed, so that it is stored or counted as failed.
      page.wanted.push_back(answers[i].ok()
                                ? unreadable_.contains(page.key)
                                : absl::IsNotFound(answers[i]) || job.backup != nullptr);
    }
    if (page.wanted_anywhere()) missing.push_back(std::move(page));
  }
  return missing;
}

// Last pages first: the host evicts them first, and a store should too.
int64_t StorageTier::StoreAll(absl::Span<const Missing> pages, Lock& lock) {
  int64_t lost = 0;
  while (!pages.empty() && absl::Now() < closing_deadline_) {
    const size_t count = std::min<size_t>(pages.size(), batch_pages_);
    lost += StoreBatch(pages.last(count), lock);
    pages.remove_suffix(count);
  }
  return lost;
}

int64_t StorageTier::StoreBatch(absl::Span<const Missing> pages, Lock& lock) {
  EntryTable& table = cache_.host.table();
  std::vector<Missing> present;
  std::vector<EntryId> entries;
  for (const Missing& page : pages) {
    const EntryId id = table.Find(page.key);
    if (id == kNoEntry || !page.wanted_anywhere()) continue;
    table.Hold(id);
    present.push_back(page);
    entries.push_back(id);
  }
  // A page may have been evicted and backed up again since it was queued.
  std::vector<Write> backups;
  cache_.host.CollectWrites(entries, backups);
  absl::Status whole = cache_.monitor->status();
  for (const Write& backup : backups) whole.Update(AwaitEvent(backup.end, lock));

  if (whole.ok()) PutEverywhere(present, entries, lock);
  for (const EntryId id : entries) table.Unhold(id);
  return pages.size() - (whole.ok() ? entries.size() : 0);
}

void StorageTier::PutEverywhere(absl::Span<const Missing> pages, absl::Span<const EntryId> entries,
                                Lock& lock) {
  std::vector<bool> taken(pages.size());
  std::vector<bool> refused(pages.size());
  for (size_t level = 0; level < levels_.size(); ++level) {
    std::vector<size_t> offered;
    std::vector<PageStore::Write> writes;
    for (size_t i = 0; i < pages.size(); ++i) {
      if (!pages[i].wanted[level]) continue;
      offered.push_back(i);
      writes.push_back({StoreKey(pages[i].key), BytesOf(cache_.host.table()[entries[i]].page)});
    }
    const std::vector<absl::Status> results = Put(levels_[level], writes, lock);
    for (size_t n = 0; n < results.size(); ++n) {
      (results[n].ok() ? taken : refused)[offered[n]] = true;
      if (results[n].ok()) unreadable_.erase(pages[offered[n]].key);
    }
  }
  stats_.stored_pages += std::ranges::count(taken, true);
  stats_.failed_stores += std::ranges::count(refused, true);
}

std::vector<absl::Status> StorageTier::Put(Level& level, absl::Span<const PageStore::Write> writes,
                                           Lock& lock) {
  if (writes.empty()) return {};
  const absl::Time start = absl::Now();
  const absl::Time deadline = Deadline();
  std::vector<absl::Status> results;
  {
    const Unlocked unlocked(lock);
    results = level.store->Put(writes, deadline);
  }
  CountLatency(absl::Now() - start, stats_.store_latency);
  for (const absl::Status& result : results) {
    if (!std::exchange(level.failing, !result.ok()) && level.failing) {
      Log(LogLevel::kWarning, absl::StrCat("pages are not reaching storage: ", result.message()));
    }
  }
  return results;
}

std::shared_ptr<Fetch> StorageTier::StartFetch(std::vector<PageKey> keys) {
  const std::shared_ptr<Fetch>& fetch =
      fetches_.emplace_back(std::make_shared<Fetch>(std::move(keys)));
  fetch->ticket = TakeTicket();
  fetch_queued_.notify_one();
  return fetch;
}

void StorageTier::Await(const Fetch& fetch, Lock& lock, absl::Duration timeout) {
  WaitFor(job_ended_, lock, timeout, [&] { return fetch.done; });
}

void StorageTier::Stop(Fetch& fetch) {
  fetch.stopped = true;
  cache_.host.Shrink(fetch.host, 0);
  stats_.prefetch_pages -= std::exchange(fetch.pages, 0);
  if (std::erase_if(fetches_, [&](const auto& queued) { return queued.get() == &fetch; }) > 0) {
    ReturnTicket(fetch.ticket);
  }
}

void StorageTier::ServeFetches() {
  Lock lock(cache_.mutex);
  for (;;) {
    fetch_queued_.wait(
        lock, [&] { return !fetches_.empty() || closing_deadline_ != absl::InfiniteFuture(); });
    if (fetches_.empty()) return;
    const std::shared_ptr<Fetch> fetch = std::move(fetches_.front());
    fetches_.pop_front();
    RunFetch(*fetch, lock);
    fetch->done = true;
    ReturnTicket(fetch->ticket);
  }
}

void StorageTier::RunFetch(Fetch& fetch, Lock& lock) {
  const absl::Span<const PageKey> keys = fetch.keys;
  std::vector<EntryId> found;
  cache_.host.table().FindRun(keys, found);
  cache_.device.table().FindRun(keys.subspan(found.size()), found);
  const int64_t in_memory = std::ssize(found);
  if (in_memory == std::ssize(keys)) return;
  const int64_t listed = LeadingOk(Contains(*options_.store, keys.subspan(in_memory), lock));
  // The host takes a page only with its ancestors, so those on the device alone are fetched too.
  while (listed > 0 && !fetch.stopped && FetchBatch(fetch, in_memory + listed, lock)) {
  }
}

bool StorageTier::FetchBatch(Fetch& fetch, int64_t end, Lock& lock) {
  CacheTier& host = cache_.host;
  const auto keys = absl::MakeSpan(fetch.keys).first(end);
  host.Attach(fetch.host, keys);
  const int64_t first = std::ssize(fetch.host);
  const int64_t count = BackupBatch(cache_).FindRoom(
      std::min({end - first, batch_pages_, options_.max_prefetch_pages - stats_.prefetch_pages}),
      nullptr);
  if (count == 0) return false;
  host.Free(host.EvictFor(count));
  const absl::StatusOr<std::vector<PageId>> pages = host.allocator().Allocate(count, fetch_gate_);
  if (!pages.ok()) return false;

  // The batch keeps its ancestors itself, since the fetch may be stopped meanwhile.
  Chain chain = host.Share(fetch.host);
  stats_.prefetch_pages += count;
  const int64_t read = Read(keys.subspan(first, count), *pages, lock);
  stats_.prefetch_pages -= count;

  // Some may have come by another way meanwhile.
  host.Attach(chain, keys.first(first + read));
  const int64_t skipped = std::ssize(chain) - first;
  const int64_t added = read - skipped;
  const absl::Span<const PageId> all = *pages;
  host.Insert(chain, keys.subspan(chain.size(), added), all.subspan(skipped, added),
              CacheTier::kNoWrite);
  host.allocator().Release(all.first(skipped)).IgnoreError();
  host.allocator().Release(all.subspan(read)).IgnoreError();
  if (!fetch.stopped && read > 0) {
    std::swap(fetch.host, chain);
    if (fetch.end == 0) fetch.begin = first;
    fetch.end = first + read;
    fetch.pages += read;
    stats_.prefetch_pages += read;
  }
  host.Shrink(chain, 0);
  return read == count;
}

int64_t StorageTier::Read(absl::Span<const PageKey> keys, absl::Span<const PageId> pages,
                          Lock& lock) {
  const absl::StatusOr<EventPtr> unused = cache_.backend.Record(fetch_gate_, Timing::kUntimed);
  if (!unused.ok() || !AwaitEvent(*unused, lock).ok()) return 0;

  std::vector<PageStore::Read> reads(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) reads[i] = {StoreKey(keys[i]), BytesOf(pages[i])};
  const absl::Time start = absl::Now();
  const absl::Time deadline = Deadline();
  std::vector<absl::Status> results;
  {
    const Unlocked unlocked(lock);
    results = options_.store->Get(reads, deadline);
  }
  CountLatency(absl::Now() - start, stats_.fetch_latency);

  for (size_t i = 0; i < keys.size(); ++i) {
    if (results[i].ok()) continue;
    ++stats_.failed_fetches;
    if (unreadable_.size() >= kMaxUnreadableKeys) unreadable_.clear();
    if (absl::IsNotFound(results[i])) unreadable_.insert(keys[i]);
  }
  const int64_t read = LeadingOk(results);
  stats_.fetched_pages += read;
  return read;
}

}  // namespace kvtier::internal
