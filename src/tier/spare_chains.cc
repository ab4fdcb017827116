#include "tier/spare_chains.h"

#include <algorithm>
#include <cassert>
#include <vector>

namespace kvtier::internal {

void SpareChains::Offer::Renew() {
  if (listed_ || chain_.empty()) return;
  listed_ = all_.offers_.emplace(rank_, this).second;
  assert(listed_);
}

void SpareChains::Offer::Withdraw() {
  if (std::exchange(listed_, false)) all_.offers_.erase(rank_);
}

void SpareChains::Offer::Join(Chain later) {
  chain_.Join(std::move(later));
  Renew();
}

void SpareChains::Offer::Empty() {
  Withdraw();
  chain_.Cut(0);
  if (on_emptied_) on_emptied_();
}

void SpareChains::GiveWay(int64_t pages, Kind last_kind) {
  while (!offers_.empty() && tier_.available() < pages) {
    Offer& offer = *offers_.begin()->second;
    if (offer.rank_.first > last_kind) return;
    offer.Empty();
  }
}

void SpareChains::EmptyAllCopies() {
  while (!offers_.empty() && offers_.rbegin()->first.first == Kind::kCopy) {
    offers_.rbegin()->second->Empty();
  }
}

int64_t SpareChains::Probe(int64_t pages) {
  if (tier_.available() >= pages) return pages;
  std::vector<EntryId> holds;
  holds.reserve(offers_.size());
  for (const auto& [rank, offer] : offers_) {
    holds.insert(holds.end(), offer->chain_.held().begin(), offer->chain_.held().end());
  }
  return std::min(pages, tier_.AvailableWithout(holds));
}

}  // namespace kvtier::internal
