#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tier/event_feed.h"
#include "index/entry_table.h"
#include "kvtier/cache_stats.h"
#include "kvtier/pool.h"
#include "core/page_allocator.h"

namespace kvtier::internal {

// The entries of a request's leading pages in one tier. It has one hold, on the last of them.
using Chain = std::vector<EntryId>;

// The work that fills some pages. They are hits as soon as it is queued, so readers wait for it.
struct Write {
  EventPtr end;
  // Set if it is a load, whose readers can wait layer by layer.
  std::optional<Transfer> load;
};

// One tier of a cache: its entries, the pool that their pages come from, and the writes that may
// still be running. Every entry's parent is in the same tier. The allocator keeps readers from
// being overwritten; the writes keep them from reading too early. Not thread-safe.
class CacheTier {
 public:
  // Names a write in an entry's note. After the numbers wrap, a reader at worst waits needlessly.
  using WriteId = uint32_t;
  static constexpr WriteId kNoWrite = 0;

  // `feed` must outlive the tier.
  CacheTier(Tier name, Pool pool, EntryTable table, EventFeed& feed);
  // Returns the cached pages to the pool. Nothing may be held.
  ~CacheTier();

  EntryTable& table() { return table_; }
  PageAllocator& allocator() const;
  int64_t available() const { return pool_.free_pages() + table_.evictable(); }
  TierStats stats() const;
  std::vector<PageId> PagesOf(absl::Span<const EntryId> entries) const;

  // Extends `chain` along `keys`, which start at a request's first page, as far as the tier has
  // them.
  void Attach(Chain& chain, absl::Span<const PageKey> keys);
  // Extends it by an entry that is present, or by new ones.
  void Link(Chain& chain, EntryId id);
  void Insert(Chain& chain, absl::Span<const PageKey> keys, absl::Span<const PageId> pages,
              WriteId write);
  // The same for entries whose pages and write come with Fill.
  void Reserve(Chain& chain, absl::Span<const PageKey> keys) { Insert(chain, keys, {}, kNoWrite); }
  void Fill(absl::Span<const EntryId> reserved, absl::Span<const PageId> pages, WriteId write);
  // Cuts it to at most `size` entries.
  void Shrink(Chain& chain, int64_t size);
  // The same, and removes the entries that nobody else needs.
  void Discard(Chain& chain, int64_t size);
  Chain Share(const Chain& chain);

  // Removes enough entries for `pages` to be free once they have been passed to Free.
  std::vector<EntryId> EvictFor(int64_t pages);
  void Free(absl::Span<const EntryId> removed);
  void Clear() { Free(table_.Clear()); }

  WriteId AddWrite(Write write);
  // Adds the writes of `entries` that may not have ended to `writes`, unless they are there.
  void CollectWrites(absl::Span<const EntryId> entries, std::vector<Write>& writes);

 private:
  void Report(CacheEvent::Kind kind, absl::Span<const EntryId> entries);
  void DropEndedWrites();

  const Tier name_;
  const Pool pool_;
  EntryTable table_;
  EventFeed& feed_;
  std::deque<Write> writes_;
  WriteId first_write_ = 1;
};

}  // namespace kvtier::internal
