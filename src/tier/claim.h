#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "tier/chain.h"
#include "tier/page_tier.h"

namespace kvtier::internal {

// The keys of some pages of a request that follow each other. None is listed twice.
struct KeyRun {
  // Pages `begin` to `end - 1` of a request with `all` as its keys.
  static KeyRun Of(absl::Span<const PageKey> all, int64_t begin, int64_t end, int64_t generation) {
    return {all.subspan(begin, end - begin), begin,
            begin > 0 ? std::optional(all[begin - 1]) : std::nullopt, generation};
  }

  absl::Span<const PageKey> keys;
  // The place of the first in the request, and the key before it, which the tier need not have.
  int64_t first = 0;
  std::optional<PageKey> parent;
  int64_t generation = 0;
};

// Pages reserved for the keys of a run that a tier lacks. They are no hits until it is published,
// and dropping it abandons them. It holds the run's other entries meanwhile, those that another
// claim has reserved included. Guarded as a chain is.
class Claim {
 public:
  // Is told how many pages the run lacks, while those that it has are held, and may make room.
  using OnNeed = absl::FunctionRef<void(int64_t pages)>;

  // Evicts as needed. Where every page is held, the end of the run is left out.
  static Claim Reserve(
      PageTier& tier, const KeyRun& run, OnNeed on_need = [](int64_t) {},
      PageTier::OnEvicted on_evicted = [](absl::Span<const EntryId>) {});
  // The same with pages of the caller's, one for each key. Those that are not needed are freed.
  static Claim Reserve(PageTier& tier, const KeyRun& run, OwnedPages pages);

  Claim(Claim&& other) noexcept;
  Claim& operator=(Claim&&) = delete;
  ~Claim();

  // The reserved entries, parents first, and the place of each in the request.
  absl::Span<const EntryId> entries() const { return reserved_; }
  absl::Span<const int32_t> positions() const { return positions_; }
  // The page after the last that the tier has or has reserved.
  int64_t end() const { return chain_.end(); }

  // The pages are hits from now on, behind `write`. Returns the hold on the whole run. Claims that
  // share entries are published in the order in which they were made.
  Chain Publish(const FencePtr& write) &&;
  // The caller publishes or abandons the entries itself, in the tier.
  void Detach() && { reserved_.clear(); }

 private:
  // Gives `pages` to the first of the keys whose entry in `found` is kNoEntry. The others are held.
  Claim(PageTier& tier, const KeyRun& run, EntryId parent, absl::Span<const EntryId> found,
        absl::Span<const PageId> pages);

  PageTier& tier_;
  Chain chain_;
  // A decode step reserves one page for each request.
  absl::InlinedVector<EntryId, 4> reserved_;
  absl::InlinedVector<int32_t, 4> positions_;
};

}  // namespace kvtier::internal
