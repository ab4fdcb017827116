#pragma once

#include <cassert>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "index/evictor.h"
#include "kvtier/page_index.h"
#include "kvtier/page_key.h"
#include "kvtier/types.h"

namespace kvtier::internal {

// One tier's cached pages, as a forest in which a page's parent is the page before it, if the table
// has that. Holding an entry keeps its ancestors too. The owner supplies the page ids and takes
// them back. Deterministic. Not thread-safe.
//
// Entries of an earlier *generation* are *old*, and *expired* once nobody holds them. Nothing finds
// an expired entry. The children of an old entry are old.
class EntryTable {
 public:
  static constexpr int64_t kMaxCapacity = int64_t{1} << 28;

  static constexpr int kGenerationBits = 24;

  enum class State : uint8_t { kPublished, kReserved, kAbandoned };

  // What the owner keeps in an entry.
  struct Note {
    PageId page;
    // Names the work that fills the page.
    uint32_t write;
  };
  enum class Flag : uint8_t { kAnnounced = 1, kBackedUp = 2, kUnstored = 4 };

  // One cache line. After an entry has left, it stays readable until the next Insert.
  class alignas(64) Entry {
   public:
    const PageKey& key() const { return key_; }
    EntryId parent() const { return parent_; }
    bool held() const { return holds_ > 0; }
    // By one holder or one child, and no other.
    bool held_once() const { return holds_ == 1; }
    bool has_children() const { return children_ > 0; }
    // How many ancestors it had when it was last linked.
    int32_t depth() const { return depth_; }
    PageId page() const { return note_.page; }
    uint32_t write() const { return note_.write; }
    State state() const { return static_cast<State>(state_); }
    bool published() const { return state() == State::kPublished; }
    bool has(Flag flag) const { return (flags_ & static_cast<uint8_t>(flag)) != 0; }

   private:
    friend class EntryTable;

    Note note_;
    uint32_t generation_ : kGenerationBits;
    uint32_t state_ : 2;
    uint32_t flags_ : 3;
    uint32_t used_ : 1;
    uint32_t orphan_ : 1;
    // Whether it had to pass over full buckets, and its place: bucket * kWays + way.
    uint32_t displaced_ : 1;
    uint32_t place_;
    EntryId parent_;
    int32_t depth_;
    // Its own holds, plus one for each child that is held.
    int32_t holds_;
    // In an entry that has left, the next free entry.
    int32_t children_;
    PageKey key_;
  };

  static absl::StatusOr<EntryTable> Create(int64_t capacity, int page_size, EvictionPolicy policy);
  // The same with an evictor of the caller's, unless that is null.
  static absl::StatusOr<EntryTable> Create(int64_t capacity, int page_size, EvictionPolicy policy,
                                           std::unique_ptr<Evictor> evictor);
  // Replaces the evictor, while the table is empty, by a `Wrapper` that is made of it and `args`.
  template <typename Wrapper, typename... Args>
  Wrapper& WrapEvictor(Args... args) {
    assert(size_ == 0);
    evictor_ = std::make_unique<Wrapper>(std::move(evictor_), args...);
    return static_cast<Wrapper&>(*evictor_);
  }

  const Entry& operator[](EntryId id) const { return entries_[id]; }
  void SetNote(EntryId id, Note note) { entries_[id].note_ = note; }
  void SetState(EntryId id, State state) { entries_[id].state_ = static_cast<uint8_t>(state); }
  void SetFlag(EntryId id, Flag flag) { entries_[id].flags_ |= static_cast<uint8_t>(flag); }
  void ClearFlag(EntryId id, Flag flag) { entries_[id].flags_ &= ~static_cast<uint8_t>(flag); }

  // The expired entries are among these two.
  int64_t size() const { return size_; }
  int64_t evictable() const { return size_ - held_; }
  int64_t expired() const { return expired_; }
  int64_t evictions() const { return evictions_; }
  // How often an entry without a parent has got one.
  int64_t adoptions() const { return adoptions_; }
  int64_t generation() const { return generation_; }
  bool IsOld(const Entry& entry) const { return entry.generation_ != Stamp(generation_); }

  // kNoEntry if there is none.
  EntryId Find(const PageKey& key) const;
  // Appends to `found` the entries of the leading keys that are published.
  void FindRun(absl::Span<const PageKey> keys, std::vector<EntryId>& found) const;
  // The entry of each key, or kNoEntry.
  std::vector<EntryId> FindAll(absl::Span<const PageKey> keys) const;
  // The same for keys that follow each other, and of which each stands for all before it. Without
  // orphans, none can be present after one that is absent.
  std::vector<EntryId> FindChained(absl::Span<const PageKey> keys) const;

  // For long lists of keys, of which several tables have a few each: the digests serve them all.
  struct Found {
    std::vector<EntryId> entries;
    // Of each among the keys.
    std::vector<int32_t> places;
  };
  static std::vector<uint64_t> DigestsOf(absl::Span<const PageKey> keys);
  Found FindFew(absl::Span<const PageKey> keys, absl::Span<const uint64_t> digests) const;

  // Adds `keys`, each the child of the one before, under `parent`, and appends their entries to
  // `added`. They are absent, and the table has room. They start published, and the last with one
  // hold.
  void Insert(EntryId parent, absl::Span<const PageKey> keys, absl::Span<const PageId> pages,
              uint32_t write, int64_t generation, std::vector<EntryId>& added);
  // An entry without a parent is not its request's first page. It is an *orphan* until it gets one.
  void MarkOrphan(EntryId id);
  // A request of `generation` has found `id` after `previous`, which may be kNoEntry. If it has no
  // parent it gets that one, and a request of this generation makes it current.
  void Link(EntryId previous, EntryId id, int64_t generation) {
    Entry& entry = entries_[id];
    if (previous != kNoEntry) {
      if (entry.parent_ == kNoEntry) Adopt(id, previous);
      entry.depth_ = entries_[previous].depth_ + 1;
    }
    if (generation == generation_ && IsOld(entry)) Renew(id);
  }
  // Both ignore kNoEntry. Unhold returns the last of the entry and its ancestors that is still
  // held.
  void Hold(EntryId id) {
    if (id != kNoEntry && entries_[id].holds_++ == 0) OnFirstHold(id);
  }
  EntryId Unhold(EntryId id) {
    assert(id == kNoEntry || entries_[id].held());
    return id == kNoEntry || --entries_[id].holds_ > 0 ? id : OnLastUnhold(id);
  }
  // Reports one request's entries, which are held, to the policy.
  void Use(absl::Span<const EntryId> chain);
  // The same for those of `groups`' keys that it has.
  void UseGroups(absl::Span<const GroupKeys> groups);
  // The same for one group with that `window`.
  void UseWindows(absl::Span<const uint64_t> digests, const Found& found, int64_t window);
  // As the evictor's OnReturn, for those of `keys` that it has, which are held.
  void NoteReturn(absl::Span<const PageKey> keys);

  // How many entries to evict before taking `pages` from a tier with `free_pages`. With `keep_runs`
  // a full tier of small pages also keeps a few pages free. Each allocation cuts a run, and the cut
  // heals only if both sides are free at once, so without them runs would shrink for ever.
  int64_t Shortfall(int64_t pages, int64_t free_pages, bool keep_runs) const;
  // Removes `count <= evictable()` entries and lists them, each before its parent. None has
  // expired.
  std::vector<EntryId> Evict(int64_t count);
  // The same for all evictable entries, which the policy does not take for a lack of room.
  std::vector<EntryId> Clear();
  // The same for `count <= expired()` expired entries. One that expires later than its generation
  // ends, and has no children, is the owner's to erase at once.
  std::vector<EntryId> RemoveExpired(int64_t count);
  // Makes every entry old, in constant time.
  void BeginGeneration();
  // The entries that are not old, and the expired ones. Each comes before its parent.
  std::vector<EntryId> ListCurrent() const;
  std::vector<EntryId> ListExpired() const;
  // Removes an entry that is not held and has no children.
  void Erase(EntryId id);

 private:
  // One cache line of the map from keys to entries. A key goes in the first bucket with room, from
  // its home on. Buckets are rarely full, so most calls take no branch that depends on the key.
  static constexpr int kWays = 8;
  struct alignas(64) Bucket {
    // A byte for each way: 0 if it is empty, or else 7 bits of the key's digest, plus 0x80.
    uint64_t tags;
    EntryId ids[kWays];
    // How many entries passed over this bucket because it was full.
    int32_t passed;
  };
  struct Unmap {
    size_t bytes;
    void operator()(void* memory) const;
  };

  EntryTable() = default;

  static uint32_t Stamp(int64_t generation) { return generation % (1 << kGenerationBits); }
  bool IsExpired(const Entry& entry) const { return entry.holds_ == 0 && IsOld(entry); }
  template <typename Wanted>
  std::vector<EntryId> List(Wanted wanted) const;
  void MarkUsed(GroupUse& use);
  void OnFirstHold(EntryId id);
  EntryId OnLastUnhold(EntryId id);
  EntryId RootOf(EntryId id);
  // Puts `root` under `parent`, unless that is its descendant.
  void Adopt(EntryId root, EntryId parent);
  // Makes a held entry and its ancestors current.
  void Renew(EntryId id);

  uint32_t Home(uint64_t digest) const { return ((digest >> 32) * bucket_count_) >> 32; }
  uint32_t Next(uint32_t bucket) const { return bucket + 1 == bucket_count_ ? 0 : bucket + 1; }
  EntryId Find(const PageKey& key, uint64_t digest) const;
  // Calls `visit(i, digest)` for each key, with its bucket prefetched, until it returns false.
  template <typename Visit>
  void ForEachKey(absl::Span<const PageKey> keys, Visit visit) const;
  void AddToBucket(EntryId id, uint64_t digest);
  void Unlink(EntryId id);
  void RemoveFromBucket(EntryId id);

  std::unique_ptr<void, Unmap> memory_{nullptr, {0}};
  Entry* entries_ = nullptr;
  Bucket* buckets_ = nullptr;
  uint32_t bucket_count_ = 0;
  std::unique_ptr<Evictor> evictor_;
  EntryId first_free_ = kNoEntry;
  EntryId first_untouched_ = 0;
  int64_t spare_pages_ = 0;
  int64_t size_ = 0;
  int64_t held_ = 0;
  int64_t evictions_ = 0;
  int64_t generation_ = 0;
  int64_t expired_ = 0;
  int64_t orphans_ = 0;
  int64_t adoptions_ = 0;
  // An entry and one of its ancestors, so that joining many trees does not climb each time.
  std::pair<EntryId, EntryId> shortcut_ = {kNoEntry, kNoEntry};
  // Every expired entry without children is `next_expired_`, or lies at or after `sweep_`.
  EntryId next_expired_ = kNoEntry;
  EntryId sweep_ = 0;
};

}  // namespace kvtier::internal
