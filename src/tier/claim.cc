#include "tier/claim.h"

#include <algorithm>
#include <cassert>
#include <numeric>
#include <utility>

namespace kvtier::internal {
namespace {

// What a tier has of a run. It is held, so that the run does not lose its own pages to make room.
class Found {
 public:
  Found(PageTier& tier, const KeyRun& run)
      : parent_(run.parent && !tier.has_lone_entries() ? tier.table().Find(*run.parent) : kNoEntry),
        entries_(tier.has_chained_keys() ? tier.table().FindChained(run.keys)
                                         : tier.table().FindAll(run.keys)),
        holds_(tier) {
    holds_.Add(parent_);
    for (const EntryId id : entries_) holds_.Add(id);
  }

  EntryId parent() const { return parent_; }
  // kNoEntry for each absent key.
  absl::Span<const EntryId> entries() const { return entries_; }
  int64_t absent() const { return std::ssize(entries_) - holds_.size() + (parent_ != kNoEntry); }

 private:
  const EntryId parent_;
  const std::vector<EntryId> entries_;
  Holds holds_;
};

bool IsAbandoned(const PageTier::Entry& entry) {
  return entry.state() == EntryTable::State::kAbandoned;
}

}  // namespace

Claim Claim::Reserve(PageTier& tier, const KeyRun& run, OnNeed on_need,
                     PageTier::OnEvicted on_evicted) {
  const Found found(tier, run);
  on_need(found.absent());
  const int64_t count = std::min(found.absent(), tier.available());
  tier.MakeRoom(count, on_evicted);
  // Another user of the pool may have been quicker.
  return {tier, run, found.parent(), found.entries(),
          tier.Take(count).value_or(OwnedPages()).Release()};
}

Claim Claim::Reserve(PageTier& tier, const KeyRun& run, OwnedPages pages) {
  assert(pages.size() == std::ssize(run.keys));
  const Found found(tier, run);
  std::vector<PageId> needed;
  std::vector<PageId> spare;
  const EntryId* id = found.entries().begin();
  for (const PageId page : pages.Release()) {
    if (*id != kNoEntry && IsAbandoned(tier[*id])) {
      tier.ReplacePage(*id, page, nullptr);
    } else {
      (*id == kNoEntry ? needed : spare).push_back(page);
    }
    ++id;
  }
  tier.Free(spare);
  return {tier, run, found.parent(), found.entries(), needed};
}

Claim::Claim(PageTier& tier, const KeyRun& run, EntryId parent, absl::Span<const EntryId> found,
             absl::Span<const PageId> pages)
    : tier_(tier), chain_(tier, run.generation, run.first) {
  std::vector<EntryId> entries;
  // Reserves the entries from index `from` on.
  const auto reserve = [&](size_t from) {
    for (size_t i = from; i < entries.size(); ++i) tier.Reserve(entries[i]);
    reserved_.insert(reserved_.end(), entries.begin() + from, entries.end());
    positions_.resize(reserved_.size());
    std::iota(positions_.end() - (entries.size() - from), positions_.end(), run.first + from);
  };
  if (parent != kNoEntry) tier.Link(kNoEntry, {parent}, run.generation);
  for (size_t i = 0; i < found.size(); parent = entries.back()) {
    if (found[i] != kNoEntry) {
      tier.Link(parent, {entries.emplace_back(found[i])}, run.generation);
      if (IsAbandoned(tier[found[i]])) reserve(i);
      ++i;
      continue;
    }
    if (pages.empty()) break;
    // There are no more pages than absent keys.
    size_t count = 1;
    while (count < pages.size() && found[i + count] == kNoEntry) ++count;
    tier.Insert(parent, run.keys.subspan(i, count), pages.first(count), nullptr, run.generation,
                entries);
    pages.remove_prefix(count);
    const bool alone = tier.has_lone_entries();
    if (parent == kNoEntry && run.first > 0 && !alone) tier.MarkOrphan(entries[i]);
    reserve(i);
    i += count;
    for (const EntryId id : absl::MakeSpan(entries).last(alone ? count : 1)) tier.LetGo(id);
  }
  chain_ = Chain(tier, run.generation, run.first, std::move(entries));
}

Claim::Claim(Claim&& other) noexcept
    : tier_(other.tier_),
      chain_(std::move(other.chain_)),
      reserved_(std::move(other.reserved_)),
      positions_(std::move(other.positions_)) {
  other.reserved_.clear();
}

Claim::~Claim() { tier_.Abandon(reserved_); }

Chain Claim::Publish(const FencePtr& write) && {
  if (!reserved_.empty()) tier_.Publish(reserved_, write);
  reserved_.clear();
  tier_.Announce(chain_.entries(), chain_.first());
  return std::move(chain_);
}

}  // namespace kvtier::internal
