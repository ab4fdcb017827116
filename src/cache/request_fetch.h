#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "cache/cache_state.h"
#include "tier/store_fetcher.h"

namespace kvtier::internal {

// One request's fetch in all layer groups. All calls need the cache's lock, the destructor too.
//
// With one full group it is that group's fetch. Otherwise only a boundary that every group can
// reach is worth fetching. So each group first *surveys* the stores, and then a *round* fetches
// what the longest such hit lacks. If a page fails to come, or a slow store answers late, another
// round follows. The fetchers' threads drive it.
class RequestFetch {
 public:
  // One group's survey or share of a round.
  struct Part {
    GroupTiers* group;
    StoreFetcher::Handle fetch;
    // In a round: the hit that it is for and, in a tail group, the request's page for each key.
    int64_t end = 0;
    std::vector<int64_t> pages{};

    StoreFetcher& fetcher() const { return group->host_tier().fetcher(); }
  };

  RequestFetch(CacheState& cache, const Request& request);
  RequestFetch(const RequestFetch&) = delete;
  RequestFetch& operator=(const RequestFetch&) = delete;
  ~RequestFetch() { Stop(); }

  int64_t generation() const { return generation_; }
  // Empty if it is done.
  std::optional<Part> FindPending() const;
  // The pages that it read lie in this range.
  PageRange fetched() const;
  // Whether another would bring more to a request that has a hit of `pages` now.
  bool IsWorthRepeating(int64_t pages) const;

  // As StoreFetcher's.
  void Expedite();
  void Stop();

 private:
  Part Begin(GroupTiers& group, absl::Span<const PageKey> keys, int64_t elsewhere, bool is_survey);
  void BeginRound();
  // Begins the rounds that are due.
  void Update();
  // Notes the pages at which the last round ended early. False if another round must not follow.
  bool CloseRound();
  int64_t LongestHit() const;
  PageRange FetchedBy(const Part& part) const;

  CacheState& cache_;
  const int64_t generation_;
  // Empty with one full group.
  std::vector<PageKey> keys_;
  // Empty, or one for each group.
  std::vector<Part> surveys_;
  std::vector<Part> round_;
  // The full groups' parts of earlier rounds, which still hold their pages.
  std::vector<Part> earlier_;
  PageRange fetched_earlier_;
  // The pages that were listed but did not come, as (group, page).
  absl::flat_hash_set<std::pair<int, int64_t>> lost_;
  // The hit that the last round was for, and how many answers and losses that was based on.
  int64_t goal_ = 0;
  int64_t evidence_ = 0;
  bool lacked_room_ = false;
  bool expedited_ = false;
  Backlog::Ticket ticket_;
};

}  // namespace kvtier::internal
