#include "tier/write_queue.h"

#include <algorithm>
#include <cassert>
#include <iterator>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/time/clock.h"
#include "tier/chain.h"

namespace kvtier::internal {
namespace {

// Refreshes share a look-up until it has so many keys.
constexpr int64_t kRefreshKeys = 8192;
// Between look-ups of a contested page. The pause grows with the time that it has waited.
constexpr absl::Duration kShortestPause = absl::Milliseconds(2);
constexpr absl::Duration kLongestPause = absl::Milliseconds(250);

bool HasEnded(const FencePtr& work) { return !work || work->Reached().value_or(true); }

}  // namespace

void WriteQueue::Start() {
  for (int i = 0; i < limits_.calls; ++i) threads_.emplace_back(&WriteQueue::Serve, this);
}

WriteQueue::~WriteQueue() {
  {
    const MutexLock lock(mutex_);
    closing_ = true;
  }
  changed_.NotifyAll();
  for (std::thread& thread : threads_) thread.join();
}

void WriteQueue::Store(std::shared_ptr<WriteOrder> order) {
  mutex_.AssertHeld();
  const int64_t taken = std::min(order->size(), limits_.queued_pages - queued_pages_);
  for (int64_t i = taken; i < order->size(); ++i) Report(*order, i, kDropped);
  if (taken == 0) return;
  FencePtr backup = order->backup();
  const auto job =
      std::make_shared<Job>(Job{std::move(order), stores_backlog_.Begin(), std::move(backup)});
  for (int64_t i = taken; i-- > 0;) waiting_.push_front({job, i});
  queued_pages_ += taken;
  if (!awaiting_backup_) changed_.NotifyOne();
}

void WriteQueue::Refresh(std::shared_ptr<WriteOrder> order) {
  mutex_.AssertHeld();
  assert(HasSpareRoom(order->size()));
  queued_pages_ += order->size();
  refreshes_.push_back(std::make_shared<Job>(
      Job{std::move(order), refreshes_backlog_.Begin(), stores_backlog_.SoFar()}));
  if (!refreshing_ && refreshes_.size() == 1) changed_.NotifyOne();
}

bool WriteQueue::HasSpareRoom(int64_t pages) const {
  return queued_pages() + pages <= limits_.queued_pages / 2;
}

int64_t WriteQueue::queued_pages() const {
  mutex_.AssertHeld();
  return queued_pages_;
}

int64_t WriteQueue::unstored_pages() const {
  mutex_.AssertHeld();
  return unstored_pages_;
}

void WriteQueue::Report(WriteOrder& order, int64_t page, WriteOutcome outcome) {
  order.Report(page, outcome);
  if (outcome == kStored || !order.counts(outcome)) return;
  ++unstored_pages_;
  const EntryId id = tier_.FindPublished(order.keys()[page]);
  if (id != kNoEntry) tier_.SetUnstored(id, true);
}

void WriteQueue::CollectEnds(FenceSet& ends) const {
  ends.Add(stores_backlog_.SoFar());
  ends.Add(refreshes_backlog_.SoFar());
}

std::vector<PageKey> WriteQueue::KeysOf(const Line& pages) {
  std::vector<PageKey> keys(pages.size());
  std::ranges::transform(pages, keys.begin(), &Page::key);
  return keys;
}

void WriteQueue::Serve() {
  const MutexLock lock(mutex_);
  while (!closing_ || (queued_pages_ > 0 && !level_.closed())) {
    if (!Work()) changed_.Sleep(mutex_, retry_at_ - absl::Now());
  }
  changed_.NotifyAll();
}

bool WriteQueue::Work() {
  if (absl::Now() >= retry_at_) {
    std::ranges::move(std::exchange(contested_, {}), std::back_inserter(waiting_));
    retry_at_ = absl::InfiniteFuture();
  }
  if (!refreshing_ && !refreshes_.empty() && HasEnded(refreshes_.front()->after)) {
    if (!waiting_.empty() || !contested_.empty()) changed_.NotifyOne();
    RunRefreshes();
    return true;
  }
  if (waiting_.empty() || awaiting_backup_) return false;
  // A store that is coming back may let one call through, and fail those beside it at once.
  if (held_pages_ > 0 && level_.refuses_writes()) return false;
  if (const FencePtr backup = waiting_.back().job->after; !HasEnded(backup)) {
    awaiting_backup_ = true;
    // Put learns of an error from the pages themselves.
    Unlocked(mutex_, [&] { backup->Await(absl::InfiniteDuration()).IgnoreError(); });
    awaiting_backup_ = false;
    return true;
  }
  const Line batch = BeginBatch(waiting_, /*must_take_some=*/held_pages_ == 0);
  if (batch.empty()) return false;
  if (!waiting_.empty() || !contested_.empty()) changed_.NotifyOne();
  RunStores(batch);
  return true;
}

WriteQueue::Line WriteQueue::BeginBatch(Line& line, bool must_take_some) {
  Line batch;
  for (; !line.empty() && std::ssize(batch) < limits_.batch_pages; line.pop_back()) {
    Job& job = *line.back().job;
    if (job.pages_in_batches == 0) {
      const bool fits = held_pages_ + job.order->extent() <= limits_.held_pages;
      if (!(fits || (must_take_some && batch.empty())) || !HasEnded(job.after)) break;
      held_pages_ += job.order->extent();
    }
    ++job.pages_in_batches;
    batch.push_front(std::move(line.back()));
  }
  return batch;
}

void WriteQueue::EndBatch(const Line& batch) {
  for (const Page& page : batch) {
    if (--page.job->pages_in_batches == 0) held_pages_ -= page.job->order->extent();
  }
  assert(held_pages_ >= 0);
  if (!waiting_.empty()) changed_.NotifyOne();
}

// Even new pages are looked up: another rank or machine may have stored them, or be about to.
void WriteQueue::RunStores(const Line& batch) {
  const std::vector<PageKey> keys = KeysOf(batch);
  const StoreLevel::Results answers = Unlocked(mutex_, [&] { return level_.Claim(keys); });
  Line wanted;
  Line contested;
  std::vector<PageKey> claimed;
  for (size_t i = 0; i < batch.size(); ++i) {
    if (answers[i].ok()) continue;
    // A page is tried even if the look-up failed, so that it is stored or counted as failed.
    (absl::IsAborted(answers[i]) ? contested : wanted).push_back(batch[i]);
    if (absl::IsNotFound(answers[i])) claimed.push_back(keys[i]);
  }
  Put(wanted);
  EndBatch(batch);
  Unlocked(mutex_, [&] { level_.Unclaim(claimed); });

  queued_pages_ -= std::ssize(batch) - std::ssize(contested);
  if (contested.empty()) return;
  const absl::Time now = absl::Now();
  const absl::Duration waited = now - contested.front().job->queued;
  retry_at_ = std::min(retry_at_, now + std::clamp(waited / 4, kShortestPause, kLongestPause));
  std::ranges::move(contested, std::back_inserter(contested_));
}

void WriteQueue::RunRefreshes() {
  refreshing_ = true;
  std::deque<std::shared_ptr<Job>> jobs;
  int64_t size = 0;
  while (!refreshes_.empty() && size < kRefreshKeys && HasEnded(refreshes_.front()->after)) {
    size += refreshes_.front()->order->size();
    jobs.push_front(std::move(refreshes_.front()));
    refreshes_.pop_front();
  }
  RefreshPages(Unlocked(mutex_, [&] {
    Line pages;
    absl::flat_hash_set<PageKey> seen;
    for (const std::shared_ptr<Job>& job : jobs) {
      for (int64_t i = 0; i < job->order->size(); ++i) {
        if (jobs.size() == 1 || seen.insert(job->order->keys()[i]).second)
          pages.push_back({job, i});
      }
    }
    return pages;
  }));
  queued_pages_ -= size;
  refreshing_ = false;
}

void WriteQueue::RefreshPages(const Line& pages) {
  std::vector<PageKey> keys;
  StoreLevel::Results answers =
      Unlocked(mutex_, [&] { return level_.Claim(keys = KeysOf(pages)); });
  Line missing;
  absl::flat_hash_map<const Job*, int64_t> first_gaps;
  for (size_t i = 0; i < pages.size(); ++i) {
    if (!absl::IsNotFound(answers[i])) continue;
    missing.push_back(pages[i]);
    first_gaps.try_emplace(pages[i].job.get(), pages[i].index);
  }
  if (missing.empty()) return;
  const std::vector<PageKey> claimed = KeysOf(missing);

  // A full store lacks the same pages at every refresh. It is offered the rest only if it takes the
  // first, without which they are of no use.
  bool stored = false;
  if (level_.refuses_writes()) {
    stored = Put({missing.front()});
    missing.pop_front();
    if (!stored) missing.clear();
  }
  stored |= PutInBatches(std::move(missing));
  Unlocked(mutex_, [&] { level_.Unclaim(claimed); });
  if (!stored) return;

  // What was written is newer than the pages before it, and may have pushed them out. A second
  // look-up mends the order, and each request gets back what it had before its first gap.
  answers = Unlocked(mutex_, [&] { return level_.Contains(keys); });
  Line displaced;
  for (size_t i = 0; i < pages.size(); ++i) {
    if (!absl::IsNotFound(answers[i])) continue;
    const auto gap = first_gaps.find(pages[i].job.get());
    if (gap == first_gaps.end() || pages[i].index < gap->second) displaced.push_back(pages[i]);
  }
  PutInBatches(std::move(displaced));
}

bool WriteQueue::PutInBatches(Line pages) {
  bool stored = false;
  while (!pages.empty() && !level_.closed()) {
    const Line batch = BeginBatch(pages, /*must_take_some=*/true);
    stored |= Put(batch);
    EndBatch(batch);
  }
  return stored;
}

bool WriteQueue::Put(const Line& pages) {
  Holds holds(tier_);
  Line present;
  for (const Page& page : pages) {
    const EntryId id = tier_.FindPublished(page.key());
    holds.Add(id);
    id == kNoEntry ? Report(*page.job->order, page.index, kDropped) : present.push_back(page);
  }
  if (present.empty()) return false;
  // A page may have been evicted and backed up again since it was queued.
  FenceSet backups;
  tier_.CollectWrites(holds.entries(), backups);
  const std::vector<PageId> ids = tier_.PagesOf(holds.entries());
  const StoreLevel::Results results = Unlocked(mutex_, [&] {
    return backups.Await().ok() ? level_.Put(KeysOf(present), ids) : StoreLevel::Results();
  });
  for (size_t i = 0; i < present.size(); ++i) {
    Report(*present[i].job->order, present[i].index,
           results.empty()   ? kDropped
           : results[i].ok() ? kStored
                             : kRefused);
  }
  return std::ranges::any_of(results, &absl::Status::ok);
}

}  // namespace kvtier::internal
