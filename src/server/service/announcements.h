#pragma once

#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/types/span.h"
#include "tier/event_feed.h"
#include "tier/page_tier.h"

namespace kvtier::internal {

// The pages of a pool that one client may have told a router of, and the events that it has not
// read yet. The tier's lock guards it.
class Announcements {
 public:
  Announcements(const PageTier& tier, int64_t max_events)
      : tier_(tier), feed_(max_events), announced_(feed_.enabled() ? tier.pages() : 0) {}

  // Each follows its ancestors, and waits for a later call while one of them is not published.
  void Announce(absl::Span<const EntryId> entries) {
    if (!feed_.enabled()) return;
    std::vector<EntryId> line;
    absl::flat_hash_set<EntryId> waiting;
    for (const EntryId last : entries) {
      line.clear();
      EntryId id = last;
      for (; id != kNoEntry && !announced_[id] && !waiting.contains(id) && tier_[id].published();
           id = tier_[id].parent()) {
        line.push_back(id);
      }
      if (id != kNoEntry && !announced_[id]) {
        waiting.insert(line.begin(), line.end());
        continue;
      }
      for (auto next = line.rbegin(); next != line.rend(); ++next) Report(*next, /*stored=*/true);
    }
  }

  // These are no hits any more.
  void Retract(absl::Span<const EntryId> entries) {
    if (!feed_.enabled()) return;
    for (const EntryId id : entries) {
      if (announced_[id]) Report(id, /*stored=*/false);
    }
  }

  CacheEvents Take() { return feed_.Take(); }

 private:
  void Report(EntryId id, bool stored) {
    announced_[id] = stored;
    const EntryId parent = tier_[id].parent();
    feed_.Add({stored ? CacheEvent::Kind::kStored : CacheEvent::Kind::kRemoved, Tier::kHost,
               tier_[id].key(),
               parent == kNoEntry ? std::nullopt : std::optional(tier_[parent].key())});
  }

  const PageTier& tier_;
  EventFeed feed_;
  std::vector<bool> announced_;
};

}  // namespace kvtier::internal
