#include "index/lru.h"

namespace kvtier::internal {

void LruEvictor::OnUse(const ChainUse& use) {
  for (auto id = use.entries.rbegin(); id != use.entries.rend(); ++id) last_use_[*id] = ++clock_;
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
