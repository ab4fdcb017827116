#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <utility>

#include "tier/chain.h"

namespace kvtier::internal {

// The chains of a tier that hold their pages only while nobody needs the room. One that gives way
// is emptied. The tier's lock guards it.
class SpareChains {
 public:
  // In the order in which they give way.
  enum class Kind {
    kPrefetch,  // for a request that has not been admitted
    kCopy,      // of pages that a running request has on the device
  };
  // Within a kind, the lowest number gives way first. No two chains have the same rank.
  using Rank = std::pair<Kind, int64_t>;

  // Makes one chain spare or not. Its owner thereby lets whoever needs room empty it, and is told
  // through `on_emptied`, if that is set. The chain stays in its place, and outlives this.
  class Offer {
   public:
    Offer(SpareChains& all, Chain& chain, Rank rank, std::function<void()> on_emptied = nullptr)
        : all_(all), chain_(chain), rank_(rank), on_emptied_(std::move(on_emptied)) {}
    Offer(const Offer&) = delete;
    Offer& operator=(const Offer&) = delete;
    ~Offer() { Withdraw(); }

    // Call this again whenever the chain may have grown from empty.
    void Renew();
    void Withdraw();
    // Chain::Join, and Renew.
    void Join(Chain later);

   private:
    friend class SpareChains;

    void Empty();

    SpareChains& all_;
    Chain& chain_;
    const Rank rank_;
    const std::function<void()> on_emptied_;
    bool listed_ = false;
  };

  explicit SpareChains(PageTier& tier) : tier_(tier) {}

  // A number that no chain has had, and higher than theirs.
  int64_t NewNumber() { return numbers_++; }
  // Empties chains up to that kind until the tier has `pages` available, or none is left.
  void GiveWay(int64_t pages, Kind last_kind);
  void EmptyAllCopies();
  // How many of `pages` would be available if any could give way. None does.
  int64_t Probe(int64_t pages);

 private:
  PageTier& tier_;
  std::map<Rank, Offer*> offers_;
  int64_t numbers_ = 0;
};

}  // namespace kvtier::internal
