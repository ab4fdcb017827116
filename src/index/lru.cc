#include "index/lru.h"

#include <algorithm>

namespace kvtier::internal {

void LruEvictor::OnUse(const ChainUse& use) {
  for (auto id = use.entries.rbegin(); id != use.entries.rend(); ++id) last_use_[*id] = ++clock_;
}

void LruEvictor::OnGroupsUse(absl::Span<const uint64_t> /*digests*/,
                             absl::Span<const GroupUse> groups) {
  const auto refresh_window = [&](const GroupUse& group, int64_t end) {
    for (int64_t i = std::max<int64_t>(0, end - group.window); i < end; ++i) {
      last_use_[group.entries[i]] = ++clock_;
    }
  };
  for (const GroupUse& group : groups) refresh_window(group, group.hits);
  for (const GroupUse& group : groups) {
    if (group.window == 0) OnUse({.entries = group.entries});
  }
  for (const GroupUse& group : groups) refresh_window(group, std::ssize(group.entries));
}

void LruEvictor::AddCandidate(EntryId id) {
  if (newest_ != kNoEntry) candidates_.insert(Rank(newest_));
  newest_ = id;
}

void LruEvictor::RemoveCandidate(EntryId id) {
  if (id == newest_) {
    newest_ = kNoEntry;
  } else {
    candidates_.erase(Rank(id));
  }
}

EntryId LruEvictor::PopVictim() {
  if (newest_ != kNoEntry && (candidates_.empty() || Rank(newest_) < *candidates_.begin())) {
    return std::exchange(newest_, kNoEntry);
  }
  return candidates_.extract(candidates_.begin()).value().second;
}

}  // namespace kvtier::internal
