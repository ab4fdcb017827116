#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "tier/page_tier.h"

namespace kvtier::internal {

// What one party keeps from eviction: the entries that it has pinned, and their ancestors. Dropping
// it lets go of nothing. The tier's lock guards it.
class Pins {
 public:
  explicit Pins(PageTier& tier) : tier_(tier) {}

  // Each page counts once.
  int64_t pages() const { return pages_; }

  // Counts the ancestors that entries have got since they were pinned.
  void Recount() {
    if (std::exchange(adoptions_, tier_.table().adoptions()) == tier_.table().adoptions()) return;
    for (const EntryId id : std::vector(roots_.begin(), roots_.end())) {
      if (tier_[id].parent() == kNoEntry) continue;
      roots_.erase(id);
      cells_[id].pins_parent = true;
      Add(tier_[id].parent());
    }
  }

  void Add(EntryId id) {
    while (id != kNoEntry && CellOf(id).pins++ == 0) {
      tier_.Hold(id);
      ++pages_;
      const EntryId parent = tier_[id].parent();
      cells_[id].pins_parent = parent != kNoEntry;
      if (parent == kNoEntry) roots_.insert(id);
      id = parent;
    }
  }

  // Adds it unless that would take more than `limit` pages in all.
  bool TryAdd(EntryId id, int64_t limit) {
    Add(id);
    if (pages_ <= limit) return true;
    Remove(id);
    return false;
  }

  void Remove(EntryId id) {
    while (id != kNoEntry && --cells_[id].pins == 0) {
      const EntryId parent = cells_[id].pins_parent ? tier_[id].parent() : kNoEntry;
      if (parent == kNoEntry) roots_.erase(id);
      --pages_;
      tier_.LetGo(std::exchange(id, parent));
    }
  }

 private:
  struct Cell {
    // Its own, and one for each child that is pinned.
    uint32_t pins : 31 = 0;
    // An entry may get its parent after it was pinned.
    bool pins_parent : 1 = false;
  };

  Cell& CellOf(EntryId id) {
    if (id >= std::ssize(cells_)) cells_.resize(id + 1);
    return cells_[id];
  }

  PageTier& tier_;
  std::vector<Cell> cells_;
  // The pinned entries that pin no parent.
  absl::flat_hash_set<EntryId> roots_;
  int64_t pages_ = 0;
  int64_t adoptions_ = 0;
};

}  // namespace kvtier::internal
