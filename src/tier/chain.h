#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "tier/page_tier.h"

namespace kvtier::internal {

// One hold on the entries of a request's pages `first()` to `end() - 1` in one tier, and on the
// ancestors that the tier has. It lets go when dropped. The tier outlives it, and the tier's lock
// guards it, its destructor included.
//
// Each entry is the child of the one before, so the hold is on the last. A chain may start past the
// first page, since the pages before it may be in another tier. Where the keys are not chained, an
// entry may have another parent, and only the last is sure to stay. Entries that stand alone are
// held one by one.
class Chain {
 public:
  // Empty. `generation` is that of the keys that it will be given.
  Chain(PageTier& tier, int64_t generation, int64_t first = 0)
      : tier_(&tier), generation_(generation), first_(first) {}
  // Holds `entries`, which the caller has linked.
  Chain(PageTier& tier, int64_t generation, int64_t first, std::vector<EntryId> entries);
  // What the tier has of a request whose first `elsewhere` pages can be had from another tier: from
  // the first page on, or from that one if the tier has a gap before it and goes on after.
  static Chain Find(PageTier& tier, int64_t generation, absl::Span<const PageKey> keys,
                    int64_t elsewhere);
  Chain(Chain&& other) noexcept;
  Chain& operator=(Chain&& other) noexcept;
  ~Chain() { Cut(0); }

  bool empty() const { return entries_.empty(); }
  int64_t first() const { return first_; }
  int64_t end() const { return first_ + std::ssize(entries_); }
  EntryId operator[](int64_t page) const { return entries_[page - first_]; }
  // kNoEntry if it is empty.
  EntryId last() const { return empty() ? kNoEntry : entries_.back(); }
  absl::Span<const EntryId> entries() const { return entries_; }
  // Those on which it has a hold of its own.
  absl::Span<const EntryId> held() const {
    return tier_->has_lone_entries() || empty() ? entries() : entries().last(1);
  }
  // Those of page `page >= first()` and after.
  absl::Span<const EntryId> From(int64_t page) const;

  // Another hold on the same entries.
  Chain Share() const;
  // Grows along `keys`, which start at the request's first page, as far as they are published.
  void Attach(absl::Span<const PageKey> keys);
  // Grows by the entry of the next page.
  void Push(EntryId id) { Grow({id}); }
  // Grows by new entries for `keys`, which are the next pages' and absent. They own `pages`.
  void Insert(absl::Span<const PageKey> keys, absl::Span<const PageId> pages,
              const FencePtr& write);
  // Grows by what a chain of the same request has past its end. With a gap between them, or if this
  // is empty, it becomes that chain.
  void Join(Chain later);
  // Lets go of page `end` and those after it. Returns the last of its former entries or their
  // ancestors that anybody still holds, or kNoEntry. An empty chain starts at the first page again.
  EntryId Cut(int64_t end);

 private:
  void Grow(absl::Span<const EntryId> more);
  // Links and announces the entries from index `from` on, and moves the hold to the last.
  void HoldFrom(size_t from);

  PageTier* tier_;
  int64_t generation_;
  int64_t first_;
  std::vector<EntryId> entries_;
};

// Holds on any entries of one tier, which end when it is dropped. Guarded as a chain is.
class Holds {
 public:
  explicit Holds(PageTier& tier) : tier_(tier) {}
  // On those of `keys` that are not absent.
  Holds(PageTier& tier, absl::Span<const PageKey> keys);
  Holds(PageTier& tier, absl::Span<const GroupKeys> groups);
  Holds(const Holds&) = delete;
  Holds& operator=(const Holds&) = delete;
  ~Holds();

  absl::Span<const EntryId> entries() const { return entries_; }
  int64_t size() const { return std::ssize(entries_); }
  // Ignores kNoEntry.
  void Add(EntryId id) {
    if (id == kNoEntry) return;
    tier_.Hold(id);
    entries_.push_back(id);
  }

 private:
  PageTier& tier_;
  absl::InlinedVector<EntryId, 4> entries_;
};

}  // namespace kvtier::internal
