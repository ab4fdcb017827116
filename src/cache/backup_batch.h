#pragma once

#include <cstdint>
#include <list>
#include <utility>
#include <vector>

#include "cache/group_tiers.h"
#include "tier/claim.h"
#include "tier/owned_pages.h"
#include "tier/spare_chains.h"

namespace kvtier::internal {

// Gathers device pages into one backup, and holds their host entries until it is dropped. All its
// calls need the cache's lock, which is kept from the first addition to the start.
class BackupBatch {
 public:
  // The last kind of chain that gives up its host pages for an addition.
  using Displace = SpareChains::Kind;

  explicit BackupBatch(GroupTiers& group) : group_(group) {}

  // Adds the pages of `run` that the host lacks, as far as there is room. `sources` are the run's
  // device entries, which stay readable until the start. Then `holder`, unless null, is joined by
  // what the host has of the run.
  const Claim& Add(const KeyRun& run, absl::Span<const EntryId> sources, Displace displace,
                   SpareChains::Offer* holder = nullptr);
  // Adds device pages that are no entries, to be copied after `writes`. The host has room. Returns
  // the pages that they go to, which are to be kept until the start. Call this at most once.
  absl::StatusOr<OwnedPages> Park(absl::Span<const PageId> sources, const FenceSet& writes);

  // Keeps a hold on sources that their page table may let go of before the start, and lists them.
  absl::Span<const EntryId> Keep(Chain sources) {
    return held_.emplace_back(std::move(sources)).entries();
  }

  // Queues the backup, and returns its end. An error undoes the additions.
  absl::StatusOr<FencePtr> Start();
  // The same, but an error only counts the pages as dropped.
  void StartOrDrop();

 private:
  struct Addition {
    Claim claim;
    SpareChains::Offer* holder;
  };

  absl::StatusOr<FencePtr> Queue();

  GroupTiers& group_;
  std::list<Addition> additions_;
  // The device entry for each reserved one, in the order of the additions.
  std::vector<EntryId> sources_;
  std::vector<PageId> parked_from_;
  std::vector<PageId> parked_to_;
  FenceSet waits_;
  std::vector<Chain> held_;
};

}  // namespace kvtier::internal
