#include "tier/store_fetcher.h"

#include <algorithm>
#include <cassert>
#include <functional>
#include <utility>

#include "absl/time/clock.h"

namespace kvtier::internal {
namespace {

// Fetches share a look-up until it has so many keys.
constexpr size_t kLookUpKeys = 16384;

}  // namespace

StoreFetcher::StoreFetcher(Mutex& mutex, PageTier& tier, SpareChains& spares,
                           std::deque<StoreLevel>& levels, StoreWriter& writer, Limits limits)
    : mutex_(mutex),
      tier_(tier),
      spares_(spares),
      levels_(levels),
      writer_(writer),
      limits_(limits),
      desks_(levels.size()) {}

void StoreFetcher::Start() {
  if (!levels_.empty()) threads_.emplace_back(&StoreFetcher::ServePlans, this);
  for (size_t level = 0; level < levels_.size(); ++level) {
    threads_.emplace_back(&StoreFetcher::ServeLookUps, this, level);
    for (int i = 0; i < limits_.reads_per_level; ++i) {
      threads_.emplace_back(&StoreFetcher::ServeReads, this, level);
    }
  }
}

StoreFetcher::~StoreFetcher() {
  {
    const MutexLock lock(mutex_);
    assert(fetches_.empty());
    closing_ = true;
    plan_outdated_.NotifyAll();
    for (Desk& desk : desks_) {
      desk.reads.clear();
      desk.look_up_queued.NotifyAll();
      desk.read_queued.NotifyAll();
    }
  }
  for (std::thread& thread : threads_) thread.join();
}

StoreFetcher::Handle StoreFetcher::Begin(absl::Span<const PageKey> keys, int64_t generation,
                                         int64_t elsewhere, FetchOptions options) {
  mutex_.AssertHeld();
  auto fetch = std::make_shared<Fetch>(
      tier_, spares_, std::vector(keys.begin(), keys.end()), generation, elsewhere, levels_.size(),
      [this] { NoteRoom(); }, std::move(options));
  if (fetch->finished()) return fetch;
  fetch->Run(backlog_.Begin());
  fetches_.emplace(fetch->number(), fetch);
  for (Desk& desk : desks_) {
    desk.look_ups.push_back(fetch);
    desk.look_up_queued.NotifyOne();
  }
  // No answer may come to start the plan.
  if (std::ranges::any_of(levels_, &StoreLevel::silent)) Replan(backlog_.Begin());
  return fetch;
}

void StoreFetcher::Expedite(const Fetch& fetch) {
  mutex_.AssertHeld();
  const auto found = fetches_.find(fetch.number());
  if (found == fetches_.end() || fetch.expedited()) return;
  if (fetch.held_pages() > 0) room_made_ = absl::Now();
  found->second->Expedite();
  Replan(backlog_.Begin());
}

bool StoreFetcher::Await(const Fetch& fetch, absl::Duration timeout) {
  mutex_.AssertHeld();
  const auto is_done = [&] { return fetch.done(); };
  return planned_.Await(mutex_, is_done, timeout);
}

void StoreFetcher::Stop(const Fetch& fetch) {
  mutex_.AssertHeld();
  const auto stopped = fetches_.extract(fetch.number());
  if (stopped.empty()) return;
  if (fetch.held_pages() > 0) room_made_ = absl::Now();
  stopped.mapped()->Stop();
  planned_.NotifyAll();
  if (!fetches_.empty()) Replan(backlog_.Begin());
}

void StoreFetcher::AddTo(StorageStats& stats) const {
  mutex_.AssertHeld();
  stats.prefetch_pages += ChargedPages();
  stats.fetched_pages += fetched_pages_;
  stats.failed_fetches += failed_fetches_;
}

int64_t StoreFetcher::ChargedPages() const {
  int64_t pages = charged_in_reads_;
  for (const auto& [number, fetch] : fetches_)
    pages += fetch->expedited() ? 0 : fetch->held_pages();
  return pages;
}

void StoreFetcher::Replan(Backlog::Ticket cause) {
  causes_.push_back(std::move(cause));
  plan_outdated_.NotifyOne();
}

void StoreFetcher::NoteRoom() {
  mutex_.AssertHeld();
  room_made_ = absl::Now();
  Replan(backlog_.Begin());
}

void StoreFetcher::ServePlans() {
  const MutexLock lock(mutex_);
  while (!closing_) {
    causes_.push_back(backlog_.Begin());
    const absl::Time next =
        Plan(std::make_shared<std::vector<Backlog::Ticket>>(std::exchange(causes_, {})));
    ReportChanges();
    planned_.NotifyAll();
    if (causes_.empty()) plan_outdated_.Sleep(mutex_, next - absl::Now());
  }
}

void StoreFetcher::ReportChanges() {
  std::vector<Handle> watched;
  for (const auto& [number, fetch] : fetches_) {
    if (fetch->on_change()) watched.push_back(fetch);
  }
  for (const Handle& fetch : watched) {
    if (fetches_.contains(fetch->number())) fetch->on_change()();
  }
}

absl::Time StoreFetcher::Plan(const Backlog::Ticket& cause) {
  const absl::Time now = absl::Now();
  absl::Time next = absl::InfiniteFuture();
  int64_t quota = limits_.quota - ChargedPages();
  // Until the older ones have come to rest, they may yet leave some of the quota.
  bool older_may_leave_room = charged_in_reads_ > 0;
  for (const bool expedited : {true, false}) {
    for (const auto& [number, fetch] : fetches_) {
      if (fetch->expedited() != expedited || fetch->finished()) continue;
      const std::optional<size_t> level =
          fetch->reading() ? std::nullopt : fetch->Advance(levels_, now);
      if (fetch->finished()) continue;
      const int64_t allowed = expedited ? limits_.batch_pages : quota;
      if (!expedited) quota -= fetch->pages_to_come();
      if (level && allowed <= 0 && !older_may_leave_room) {
        next = std::min(next, PauseAtQuota(*fetch, now));
        continue;
      }
      fetch->Run(cause);
      if (now < fetch->patience_end()) next = std::min(next, fetch->patience_end());
      const int64_t reserved = fetch->pages_to_come();
      if (level && allowed > 0) PlanRead(fetch, *level, allowed);
      if (expedited) continue;
      if (fetch->finished()) quota += reserved;
      older_may_leave_room |= !fetch->finished();
    }
  }
  return next;
}

absl::Time StoreFetcher::PauseAtQuota(Fetch& fetch, absl::Time now) {
  const absl::Time end = std::max(fetch.Pause(now), room_made_) + limits_.longest_pause;
  if (now >= end || fetch.held_pages() >= limits_.quota) fetch.MarkDone();
  return fetch.done() ? absl::InfiniteFuture() : end;
}

void StoreFetcher::PlanRead(const std::shared_ptr<Fetch>& fetch, size_t level, int64_t most) {
  Desk& desk = desks_[level];
  const absl::Span<const PageKey> keys = fetch->next_keys();
  const int64_t room =
      desk.reads.empty() ? 0 : limits_.batch_pages - std::ssize(desk.reads.back().pages);
  const bool has_reader = room > 0 || desk.busy_readers < limits_.reads_per_level;
  if (!has_reader || arriving_.contains(keys.front())) return;
  OwnedPages pages = fetch->BeginRead(level, std::min(most, room > 0 ? room : limits_.batch_pages));
  if (pages.size() == 0) return;

  if (room == 0) {
    desk.reads.emplace_back().ticket = backlog_.Begin();
    ++desk.busy_readers;
    desk.read_queued.NotifyOne();
  }
  Read& read = desk.reads.back();
  arriving_.insert(keys.front());
  read.keys.insert(read.keys.end(), keys.begin(), keys.begin() + pages.size());
  read.pages.insert(read.pages.end(), pages.ids().begin(), pages.ids().end());
  tier_.CollectUses(pages.ids(), read.last_uses);
  if (!fetch->expedited()) {
    read.charged_pages += pages.size();
    charged_in_reads_ += pages.size();
  }
  read.pieces.push_back({fetch, std::move(pages)});
}

void StoreFetcher::ServeLookUps(size_t level) {
  const MutexLock lock(mutex_);
  Desk& desk = desks_[level];
  while (!closing_) {
    std::erase_if(desk.look_ups, [](const auto& fetch) { return fetch->finished(); });
    std::stable_partition(desk.look_ups.begin(), desk.look_ups.end(),
                          std::mem_fn(&Fetch::expedited));
    std::vector<std::shared_ptr<Fetch>> fetches;
    std::vector<PageKey> keys;
    for (; !desk.look_ups.empty() && keys.size() < kLookUpKeys; desk.look_ups.pop_front()) {
      const auto more = fetches.emplace_back(std::move(desk.look_ups.front()))->keys_to_look_up();
      keys.insert(keys.end(), more.begin(), more.end());
    }
    if (fetches.empty()) {
      desk.look_up_queued.Sleep(mutex_, absl::InfiniteDuration());
      continue;
    }
    const StoreLevel::Results answers =
        Unlocked(mutex_, [&] { return levels_[level].Contains(keys); });
    absl::Span<const absl::Status> rest = answers;
    for (const std::shared_ptr<Fetch>& fetch : fetches) {
      fetch->SetListed(level, rest.first(fetch->keys_to_look_up().size()));
      rest.remove_prefix(fetch->keys_to_look_up().size());
    }
    Replan(nullptr);
  }
}

void StoreFetcher::ServeReads(size_t level) {
  const MutexLock lock(mutex_);
  Desk& desk = desks_[level];
  while (!closing_) {
    if (desk.reads.empty()) {
      desk.read_queued.Sleep(mutex_, absl::InfiniteDuration());
      continue;
    }
    Read read = std::move(desk.reads.front());
    desk.reads.pop_front();
    const StoreLevel::Results results = Unlocked(mutex_, [&] {
      if (read.last_uses.Await().ok()) return levels_[level].Get(read.keys, read.pages);
      return StoreLevel::Results(read.keys.size(), absl::AbortedError(""));
    });
    --desk.busy_readers;
    EndRead(level, std::move(read), results);
  }
}

void StoreFetcher::EndRead(size_t level, Read read, absl::Span<const absl::Status> results) {
  failed_fetches_ += std::ssize(results) - std::ranges::count_if(results, &absl::Status::ok);
  charged_in_reads_ -= read.charged_pages;
  size_t first = 0;
  for (Piece& piece : read.pieces) {
    const auto own = results.subspan(first, piece.pages.size());
    arriving_.erase(read.keys[first]);
    first += own.size();
    const Chain arrived = piece.fetch->EndRead(level, std::move(piece.pages), own);
    fetched_pages_ += std::ssize(arrived.entries());
    writer_.CopyNearer(arrived.entries(), level);
  }
  Replan(std::move(read.ticket));
}

}  // namespace kvtier::internal
