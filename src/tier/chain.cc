#include "tier/chain.h"

#include <algorithm>
#include <cassert>
#include <utility>

namespace kvtier::internal {

Chain Chain::Find(PageTier& tier, int64_t generation, absl::Span<const PageKey> keys,
                  int64_t elsewhere) {
  Chain chain(tier, generation);
  chain.Attach(keys);
  if (chain.end() < elsewhere) {
    Chain later(tier, generation, elsewhere);
    later.Attach(keys);
    chain.Join(std::move(later));
  }
  return chain;
}

Chain::Chain(PageTier& tier, int64_t generation, int64_t first, std::vector<EntryId> entries)
    : tier_(&tier), generation_(generation), first_(first), entries_(std::move(entries)) {
  for (const EntryId id : held()) tier_->Hold(id);
}

Chain::Chain(Chain&& other) noexcept
    : tier_(other.tier_),
      generation_(other.generation_),
      first_(std::exchange(other.first_, 0)),
      entries_(std::exchange(other.entries_, {})) {}

Chain& Chain::operator=(Chain&& other) noexcept {
  Cut(0);
  tier_ = other.tier_;
  generation_ = other.generation_;
  first_ = std::exchange(other.first_, 0);
  entries_ = std::exchange(other.entries_, {});
  return *this;
}

absl::Span<const EntryId> Chain::From(int64_t page) const {
  assert(page >= first_);
  return entries().subspan(std::min(page, end()) - first_);
}

Chain Chain::Share() const { return {*tier_, generation_, first_, entries_}; }

void Chain::Attach(absl::Span<const PageKey> keys) {
  if (end() >= std::ssize(keys)) return;
  const size_t before = entries_.size();
  tier_->table().FindRun(keys.subspan(end()), entries_);
  HoldFrom(before);
}

void Chain::Grow(absl::Span<const EntryId> more) {
  entries_.insert(entries_.end(), more.begin(), more.end());
  HoldFrom(entries_.size() - more.size());
}

void Chain::HoldFrom(size_t from) {
  if (from == entries_.size()) return;
  const EntryId held = from == 0 ? kNoEntry : entries_[from - 1];
  const auto added = entries().subspan(from);
  tier_->Link(held, added, generation_);
  assert(!tier_->has_chained_keys() || entries_.size() == 1 ||
         (*tier_)[last()].parent() == entries_[entries_.size() - 2]);
  tier_->Announce(added, first_ + from);
  if (tier_->has_lone_entries()) {
    for (const EntryId id : added) tier_->Hold(id);
    return;
  }
  tier_->Hold(last());
  tier_->LetGo(held);
}

void Chain::Insert(absl::Span<const PageKey> keys, absl::Span<const PageId> pages,
                   const FencePtr& write) {
  if (keys.empty()) return;
  assert(!empty() || first_ == 0);
  const EntryId held = last();
  const int64_t position = end();
  tier_->Insert(held, keys, pages, write, generation_, entries_);
  tier_->Announce(From(position), position);
  if (!tier_->has_lone_entries()) tier_->LetGo(held);
}

void Chain::Join(Chain later) {
  if (later.empty()) return;
  if (empty() || later.first_ > end() || later.first_ < first_) {
    *this = std::move(later);
  } else {
    Grow(later.From(end()));
  }
}

EntryId Chain::Cut(int64_t end) {
  const EntryId held = last();
  const int64_t keep = std::clamp<int64_t>(end - first_, 0, std::ssize(entries_));
  const bool alone = !empty() && tier_->has_lone_entries();
  for (int64_t i = keep; alone && i < std::ssize(entries_); ++i) tier_->LetGo(entries_[i]);
  entries_.resize(keep);
  if (empty()) first_ = 0;
  if (alone) return kNoEntry;
  if (last() == held) return held;
  tier_->Hold(last());
  return tier_->LetGo(held);
}

Holds::Holds(PageTier& tier, absl::Span<const PageKey> keys) : tier_(tier) {
  for (const EntryId id : tier.table().FindAll(keys)) Add(id);
}

Holds::Holds(PageTier& tier, absl::Span<const GroupKeys> groups) : tier_(tier) {
  for (const GroupKeys& group : groups) {
    for (const EntryId id : tier.table().FindAll(group.keys)) Add(id);
  }
}

Holds::~Holds() {
  for (const EntryId id : entries_) tier_.LetGo(id);
}

}  // namespace kvtier::internal
