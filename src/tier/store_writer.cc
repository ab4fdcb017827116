#include "tier/store_writer.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"

namespace kvtier::internal {
namespace {

// A batch makes three calls, of which one moves pages. Calls in flight together end in any order,
// which a store that is no larger than a few requests would feel, so a small tier makes one.
constexpr int kCallsInFlight = 4;
constexpr int64_t kSmallTierPages = 256;
constexpr absl::Duration kBetweenLooks = absl::Milliseconds(1);

}  // namespace

StoreWriter::StoreWriter(Mutex& mutex, PageTier& tier, std::deque<StoreLevel>& levels,
                         int64_t max_queued_pages, int64_t batch_pages)
    : mutex_(mutex),
      tier_(tier),
      max_queued_pages_(max_queued_pages),
      enabled_(!std::ranges::all_of(levels, &StoreLevel::read_only)) {
  for (size_t i = 0; i < levels.size(); ++i) {
    if (levels[i].read_only()) continue;
    // Stores that hang leave half of the tier to backups.
    const WriteQueue::Limits limits = {
        .queued_pages = max_queued_pages,
        .batch_pages = batch_pages,
        .held_pages = tier.pages() / (2 * std::ssize(levels)),
        .calls = tier.pages() < kSmallTierPages ? 1 : kCallsInFlight};
    queues_.emplace_back(i, std::make_unique<WriteQueue>(mutex, tier, levels[i], limits));
  }
}

void StoreWriter::Start() {
  for (const auto& [level, queue] : queues_) queue->Start();
}

std::shared_ptr<WriteOrder> StoreWriter::OrderFor(absl::Span<const EntryId> entries,
                                                  const FencePtr& backup, uint8_t uncounted) {
  std::vector<PageKey> keys = tier_.KeysOf(entries);
  const int64_t extent = std::max<int64_t>(tier_[entries.back()].depth() + 1, std::ssize(keys));
  return std::make_shared<WriteOrder>(ledger_, std::move(keys), extent, backup, uncounted);
}

void StoreWriter::Store(absl::Span<const EntryId> entries, const FencePtr& backup) {
  mutex_.AssertHeld();
  if (!enabled_ || entries.empty()) return;
  const std::shared_ptr<WriteOrder> order = OrderFor(entries, backup, /*uncounted=*/0);
  ledger_.RemoveMissed(order->keys());
  for (const EntryId id : entries) tier_.SetUnstored(id, false);
  for (const auto& [level, queue] : queues_) queue->Store(order);
}

void StoreWriter::CopyNearer(absl::Span<const EntryId> entries, size_t source) {
  mutex_.AssertHeld();
  for (const auto& [level, queue] : queues_) {
    if (level >= source || entries.empty() || !queue->HasSpareRoom(std::ssize(entries))) continue;
    queue->Store(OrderFor(entries, nullptr, /*uncounted=*/kStored | kRefused | kDropped));
  }
}

void StoreWriter::Refresh(absl::Span<const PageKey> keys) {
  mutex_.AssertHeld();
  if (!enabled_ || keys.empty()) return;
  const auto order = std::make_shared<WriteOrder>(ledger_, std::vector(keys.begin(), keys.end()),
                                                  keys.size(), nullptr, /*uncounted=*/kDropped);
  for (const auto& [level, queue] : queues_) {
    if (queue->HasSpareRoom(order->size())) queue->Refresh(order);
  }
}

bool StoreWriter::IsMissed(const PageKey& key) const {
  mutex_.AssertHeld();
  return ledger_.IsMissed(key);
}

void StoreWriter::CollectEnds(FenceSet& ends) const {
  for (const auto& [level, queue] : queues_) queue->CollectEnds(ends);
}

bool StoreWriter::AwaitStores(absl::Time impatient, absl::Time deadline) const {
  std::vector<std::pair<const StoreLevel*, FencePtr>> ends;
  FenceSet all;
  for (const auto& [level, queue] : queues_) {
    all.Add(ends.emplace_back(&queue->level(), queue->StoresSoFar()).second);
  }
  const auto has_stored = [](const auto& end) {
    return end.second->Reached().value_or(false) && !end.first->refuses_writes();
  };
  for (absl::Time until = impatient;; until = absl::Now() + kBetweenLooks) {
    if (all.Await(std::min(until, deadline) - absl::Now()).ok()) return true;
    if (absl::Now() >= deadline) return false;
    if (std::ranges::any_of(ends, has_stored)) return true;
  }
}

void StoreWriter::AddTo(StorageStats& stats) const {
  mutex_.AssertHeld();
  ledger_.AddTo(stats);
  for (const auto& [level, queue] : queues_) {
    stats.levels[level].queued_pages = queue->queued_pages();
    stats.levels[level].unstored_pages = queue->unstored_pages();
    stats.queued_pages = std::max(stats.queued_pages, queue->queued_pages());
  }
}

}  // namespace kvtier::internal
