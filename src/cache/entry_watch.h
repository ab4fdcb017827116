#pragma once

#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "tier/page_tier.h"

namespace kvtier::internal {

// A page table's wait to be the only holder of a device entry. The cache's lock guards it.
class EntryWatch {
 public:
  // All watches on one tier.
  class List {
   public:
    explicit List(const PageTier& tier) : tier_(tier) {}

    // `id`, which may be kNoEntry, has lost a holder and is still held. Wakes its watch if one
    // holder is left, and those on kNoEntry in any case.
    void Wake(EntryId id) {
      if (watches_.empty()) return;
      std::vector<EntryWatch*> woken;
      Collect(kNoEntry, woken);
      if (id != kNoEntry && tier_[id].held_once()) Collect(id, woken);
      for (EntryWatch* watch : woken) watch->on_wake_();
    }

   private:
    friend class EntryWatch;

    void Collect(EntryId id, std::vector<EntryWatch*>& found) const {
      auto watch = watches_.lower_bound({id, 0});
      for (; watch != watches_.end() && watch->first.first == id; ++watch) {
        found.push_back(watch->second);
      }
    }

    const PageTier& tier_;
    // By entry, and then by number, so that all ranks wake them in one order.
    std::map<std::pair<EntryId, int64_t>, EntryWatch*> watches_;
  };

  // No two watches of a list have the same `number >= 0`. `on_wake` may set or clear this watch,
  // and lets go of no entry.
  EntryWatch(List& list, int64_t number, std::function<void()> on_wake)
      : list_(list), number_(number), on_wake_(std::move(on_wake)) {}
  EntryWatch(const EntryWatch&) = delete;
  EntryWatch& operator=(const EntryWatch&) = delete;
  ~EntryWatch() { Set(std::nullopt); }

  std::optional<EntryId> entry() const { return entry_; }
  void Set(std::optional<EntryId> entry) {
    if (entry_) list_.watches_.erase({*entry_, number_});
    if (entry) list_.watches_.emplace(std::pair(*entry, number_), this);
    entry_ = entry;
  }

 private:
  List& list_;
  const int64_t number_;
  const std::function<void()> on_wake_;
  std::optional<EntryId> entry_;
};

}  // namespace kvtier::internal
