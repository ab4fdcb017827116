#pragma once

#include <cstdint>
#include <set>
#include <utility>
#include <vector>

#include "index/evictor.h"

namespace kvtier::internal {

// Evicts the candidate whose last use is oldest. A request refreshes its last page first. Of a
// window group it refreshes the window that it resumed from, and its last.
class LruEvictor final : public Evictor {
 public:
  explicit LruEvictor(int64_t capacity) : last_use_(capacity) {}

  void OnInsert(const NewEntry& entry) override { last_use_[entry.id] = ++clock_; }
  void OnUse(const ChainUse& use) override;
  void OnGroupsUse(absl::Span<const uint64_t> digests, absl::Span<const GroupUse> groups) override;
  void AddCandidate(EntryId id) override;
  void RemoveCandidate(EntryId id) override;
  EntryId PopVictim() override;
  void OnErase(EntryId /*id*/) override {}

 private:
  std::pair<uint64_t, EntryId> Rank(EntryId id) const { return {last_use_[id], id}; }

  std::vector<uint64_t> last_use_;
  uint64_t clock_ = 0;
  // The candidate added last stays out of the set: it is usually the last victim's parent, and the
  // next victim.
  EntryId newest_ = kNoEntry;
  std::set<std::pair<uint64_t, EntryId>> candidates_;
};

}  // namespace kvtier::internal
