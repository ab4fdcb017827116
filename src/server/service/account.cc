#include "server/service/account.h"

#include <algorithm>

#include "core/status.h"
#include "tier/claim.h"
#include "tier/key_checks.h"

namespace kvtier::internal {
namespace {

// So that no count overflows.
constexpr int64_t kMaxHolds = int64_t{1} << 30;

}  // namespace

Account::Cell& Account::CellOf(EntryId id) {
  if (!Knows(id)) cells_.resize(id + 1);
  return cells_[id];
}

std::vector<EntryId> Account::Hold(const KeyList& list) {
  std::vector<EntryId> found;
  if (list.each) {
    found = tier_.table().FindAll(list.keys);
  } else {
    tier_.table().FindRun(list.keys, found);
  }
  pins_.Recount();
  size_t served = 0;
  for (; served < found.size() && holds_ < kMaxHolds; ++served) {
    EntryId& id = found[served];
    if (id == kNoEntry || !tier_[id].published()) {
      id = kNoEntry;
      continue;
    }
    if (!pins_.TryAdd(id, share_)) break;
    ++CellOf(id).holds;
    ++holds_;
  }
  found.resize(served);
  if (list.each) found.resize(list.keys.size(), kNoEntry);
  return found;
}

absl::Status Account::Release(absl::Span<const EntryId> entries) {
  for (size_t i = 0; i < entries.size(); ++i) {
    if (!Knows(entries[i]) || cells_[entries[i]].holds == 0) {
      for (const EntryId id : entries.first(i)) ++cells_[id].holds;
      return InvalidArgument("entries[", i, "] is not held by this attachment");
    }
    --cells_[entries[i]].holds;
  }
  holds_ -= std::ssize(entries);
  for (const EntryId id : entries) pins_.Remove(id);
  return absl::OkStatus();
}

// A new page pins the pages before it, so those count too.
size_t Account::Affordable(const KeyList& list, absl::Span<const EntryId> found) {
  std::vector<EntryId> tried = {list.parent ? tier_.table().Find(*list.parent) : kNoEntry};
  pins_.Recount();
  pins_.Add(tried.front());
  int64_t absent = 0;
  size_t count = 0;
  for (; count < found.size(); ++count) {
    const EntryId id = found[count];
    const bool needs_page = id == kNoEntry || tier_[id].state() == EntryTable::State::kAbandoned;
    if (id == kNoEntry) {
      ++absent;
    } else if (needs_page || !list.each) {
      pins_.Add(tried.emplace_back(id));
    }
    if (needs_page && pins_.pages() + absent > share_) break;
  }
  for (const EntryId id : tried) pins_.Remove(id);
  return count;
}

void Account::NoteEvicted(absl::Span<const EntryId> victims, Reserved& result) const {
  std::vector<PageKey> evicted = tier_.PublishedKeysOf(victims);
  if (result.evicted.empty()) evicted.swap(result.evicted);
  result.evicted.insert(result.evicted.end(), evicted.begin(), evicted.end());
}

int64_t Account::ReserveRun(absl::Span<const PageKey> keys, const std::optional<PageKey>& parent,
                            int32_t position, Reserved& result) {
  Claim claim = Claim::Reserve(
      tier_, {.keys = keys, .parent = parent},
      [&](int64_t pages) { spares_.GiveWay(pages, SpareChains::Kind::kPrefetch); },
      [&](absl::Span<const EntryId> victims) { NoteEvicted(victims, result); });
  for (const EntryId id : claim.entries()) {
    pins_.Add(result.entries.emplace_back(id));
    CellOf(id).reserved = true;
  }
  for (const int32_t place : claim.positions()) result.positions.push_back(position + place);
  const int64_t placed = claim.end();
  std::move(claim).Detach();
  return placed;
}

absl::StatusOr<Reserved> Account::Reserve(const KeyList& list) {
  const std::vector<EntryId> found = tier_.table().FindAll(list.keys);
  KVTIER_RETURN_IF_ERROR(CheckAbsentAreDistinct(list.keys, found));
  // So that none of them leaves meanwhile, which would make it absent after all.
  Holds present(tier_);
  for (const EntryId id : found) present.Add(id);
  const absl::Span<const PageKey> keys = list.keys.first(Affordable(list, found));
  Reserved result;
  int32_t placed = 0;
  if (list.each) {
    // At once, since the policy rates its candidates anew after each insertion.
    tier_.MakeRoom(std::count(found.begin(), found.begin() + keys.size(), kNoEntry),
                   [&](absl::Span<const EntryId> victims) { NoteEvicted(victims, result); });
    while (placed < std::ssize(keys) && ReserveRun({keys[placed]}, {}, placed, result) > 0) {
      ++placed;
    }
  } else if (!keys.empty()) {
    placed = ReserveRun(keys, list.parent, 0, result);
  }
  result.unplaced = std::ssize(list.keys) - placed;
  result.pages = tier_.PagesOf(result.entries);
  return result;
}

absl::Status Account::EndReservations(absl::Span<const EntryId> entries, bool written) {
  for (size_t i = 0; i < entries.size(); ++i) {
    if (!Knows(entries[i]) || !cells_[entries[i]].reserved) {
      for (const EntryId id : entries.first(i)) cells_[id].reserved = true;
      return InvalidArgument("entries[", i, "] is not reserved by this attachment");
    }
    cells_[entries[i]].reserved = false;
  }
  written ? tier_.Publish(entries, nullptr) : tier_.Abandon(entries);
  for (const EntryId id : entries) pins_.Remove(id);
  return absl::OkStatus();
}

void Account::Close() {
  for (EntryId id = 0; Knows(id); ++id) {
    if (cells_[id].reserved) EndReservations({id}, /*written=*/false).IgnoreError();
    for (; cells_[id].holds > 0; --cells_[id].holds) pins_.Remove(id);
  }
  holds_ = 0;
}

}  // namespace kvtier::internal
