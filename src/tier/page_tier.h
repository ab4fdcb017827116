#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "core/fence.h"
#include "core/page_allocator.h"
#include "index/entry_table.h"
#include "kvtier/tier_stats.h"
#include "tier/event_feed.h"
#include "tier/owned_pages.h"

namespace kvtier::internal {

// Whose keys a tier has.
enum class KeyOrigin {
  kHasher,  // each stands for all before it, so a key always follows the same key
  kCaller,  // any, in any order
  kAlone,   // a hasher's, of which any may leave first: no entry has a parent
};

// One tier: its entries, its free pages, and the fences of their writes and last uses. It knows no
// device, no bytes and no request. A page is a hit as soon as its write is queued, so readers wait
// for the writes, and writers for the last uses. Its owner's lock guards it.
//
// - Each entry has one allocated page, and no other entry has it.
// - An entry that is abandoned or old leaves with its last hold if it has no children, and
//   otherwise when its room is needed.
// - An entry is announced to the feed only after its parent, or as a request's first page, or
//   if it stands alone.
class PageTier {
 public:
  using Entry = EntryTable::Entry;
  // Sees entries that have been evicted, each before its parent, while they still have their pages.
  using OnEvicted = absl::FunctionRef<void(absl::Span<const EntryId>)>;
  using Watcher = std::function<void(absl::Span<const EntryId>)>;

  // `allocator` may have other users. It outlives the tier, and so does `feed`, which may be null.
  PageTier(Tier name, EntryTable table, PageAllocator& allocator, EventFeed* feed,
           KeyOrigin keys = KeyOrigin::kHasher, int group = 0);
  // Frees the cached pages. Entries that are still held keep theirs.
  ~PageTier() { Clear(); }
  PageTier(const PageTier&) = delete;
  PageTier& operator=(const PageTier&) = delete;

  const EntryTable& table() const { return table_; }
  const Entry& operator[](EntryId id) const { return table_[id]; }
  bool has_chained_keys() const { return keys_ == KeyOrigin::kHasher; }
  bool has_lone_entries() const { return keys_ == KeyOrigin::kAlone; }
  int64_t pages() const { return allocator_.pages(); }
  // The pages that are free or evictable.
  int64_t available() const {
    return allocator_.free_pages() + vacated_pages_ + table_.evictable();
  }
  // Those of them that can be had without losing a cached page.
  int64_t unused() const { return allocator_.free_pages() + vacated_pages_ + table_.expired(); }
  // The same if one hold on each of `held` ended.
  int64_t AvailableWithout(absl::Span<const EntryId> held);
  TierStats stats() const;
  // How many of `keys`, from the first, are published.
  int64_t CountRun(absl::Span<const PageKey> keys) const;
  // kNoEntry unless the key is published.
  EntryId FindPublished(const PageKey& key) const;
  std::vector<PageKey> KeysOf(absl::Span<const EntryId> entries) const;
  // Those of the published ones.
  std::vector<PageKey> PublishedKeysOf(absl::Span<const EntryId> entries) const;
  std::vector<PageId> PagesOf(absl::Span<const EntryId> entries) const;

  // A watcher sees each entry that comes from now on, after its parent, or that leaves, before its
  // parent. It changes no entry.
  void WatchInsertions(Watcher watcher) { on_inserted_.push_back(std::move(watcher)); }
  void WatchRemovals(Watcher watcher) { on_removed_.push_back(std::move(watcher)); }
  void DropWatchers() {
    on_inserted_.clear();
    on_removed_.clear();
  }

  // Add what may not have ended of the entries' writes, or of the pages' last uses.
  void CollectWrites(absl::Span<const EntryId> entries, FenceSet& writes);
  void CollectUses(absl::Span<const PageId> pages, FenceSet& uses) const;
  void NoteUse(absl::Span<const PageId> pages, const FencePtr& use);

  // Frees pages until `count` can be taken, or none is evictable. Expired ones go first.
  void MakeRoom(
      int64_t count, OnEvicted on_evicted = [](absl::Span<const EntryId>) {});
  // Takes free pages.
  absl::StatusOr<OwnedPages> Take(int64_t count);
  // Frees pages that the caller owns, behind `last_use` and the uses noted.
  void Free(absl::Span<const PageId> pages, const FencePtr& last_use = nullptr);
  // Evicts `count <= table().evictable()` entries. None has expired.
  void Evict(int64_t count, OnEvicted on_evicted);
  // Evicts `count <= available() - unused()` entries ahead of need. Their pages count as free, but
  // MakeRoom hands them out only after the others, so that their last uses have time to end.
  void Vacate(int64_t count, OnEvicted on_evicted);
  // Removes the key's entry, if there is one that is not held. Its entries stand alone.
  void Discard(const PageKey& key);
  // Removes every evictable entry.
  void Clear();
  // From now on, an entry that is there now is found only while it stays held.
  void BeginGeneration();
  // Tells the feed that the expired entries are gone, though they keep their pages for now. It
  // reads the whole table if any has expired since the last call.
  void ReportExpired();

  // Reports one request's entries, which are held, to the policy.
  void Use(absl::Span<const EntryId> entries) { table_.Use(entries); }
  void UseGroups(absl::Span<const GroupKeys> groups) { table_.UseGroups(groups); }
  // The same for entries that stand alone, which need not be held.
  void UseWindows(absl::Span<const uint64_t> digests, const EntryTable::Found& found,
                  int64_t window);
  void NoteReturn(absl::Span<const PageKey> keys) { table_.NoteReturn(keys); }
  void MarkBackedUp(absl::Span<const EntryId> entries) {
    for (const EntryId id : entries) table_.SetFlag(id, EntryTable::Flag::kBackedUp);
  }
  // Whether a store that should have taken its page did not.
  void SetUnstored(EntryId id, bool unstored) {
    constexpr auto kFlag = EntryTable::Flag::kUnstored;
    unstored ? table_.SetFlag(id, kFlag) : table_.ClearFlag(id, kFlag);
  }
  // Gives an entry another page with the same contents, and frees the one that it had.
  void ReplacePage(EntryId id, PageId page, const FencePtr& write);

  // The rest is what chains, holds and claims are made of.

  // Both ignore kNoEntry. LetGo returns the last of the entry and its ancestors that is still held.
  void Hold(EntryId id) { table_.Hold(id); }
  EntryId LetGo(EntryId id) {
    const EntryId still_held = table_.Unhold(id);
    if (still_held != id) RemoveUseless(id, still_held);
    return still_held;
  }
  // As EntryTable's, for entries that follow each other. Entries that stand alone get no parent,
  // and each starts with a hold.
  void Link(EntryId previous, absl::Span<const EntryId> entries, int64_t generation);
  void Insert(EntryId parent, absl::Span<const PageKey> keys, absl::Span<const PageId> pages,
              const FencePtr& write, int64_t generation, std::vector<EntryId>& added);
  void MarkOrphan(EntryId id) { table_.MarkOrphan(id); }
  // Tells the feed of those that it may know by now. The first is page `position` of its request.
  void Announce(absl::Span<const EntryId> entries, int64_t position);
  // A reservation hides an entry, and is one more hold on it until it is published or abandoned.
  void Reserve(EntryId id) {
    table_.Hold(id);
    table_.SetState(id, EntryTable::State::kReserved);
  }
  void Publish(absl::Span<const EntryId> reserved, const FencePtr& write);
  void Abandon(absl::Span<const EntryId> reserved);

 private:
  // Names a write in an entry. After the numbers wrap, a reader at worst waits needlessly.
  using WriteId = uint32_t;

  WriteId IdOf(const FencePtr& write);
  void DropEndedWrites();
  // Removes the abandoned and old entries without children from `id` up to its ancestor `end`.
  void RemoveUseless(EntryId id, EntryId end);
  // Frees the pages of entries that have left the table.
  void Remove(absl::Span<const EntryId> removed);
  void TellOfRemoval(absl::Span<const EntryId> removed);
  void ReportRemoval(EntryId id);
  void Report(CacheEvent::Kind kind, const Entry& entry);

  const Tier name_;
  EntryTable table_;
  PageAllocator& allocator_;
  EventFeed* const feed_;
  const KeyOrigin keys_;
  const int group_;
  std::vector<Watcher> on_inserted_;
  std::vector<Watcher> on_removed_;
  // Oldest first.
  std::deque<OwnedPages> vacated_;
  int64_t vacated_pages_ = 0;
  // Writes before `first_write_` have ended.
  std::deque<FencePtr> writes_;
  WriteId first_write_ = 1;
  bool has_unreported_expiry_ = false;
};

}  // namespace kvtier::internal
