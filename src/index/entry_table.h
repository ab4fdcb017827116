#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "index/eviction_policy.h"
#include "kvtier/page_key.h"
#include "kvtier/types.h"

namespace kvtier::internal {

inline constexpr PageId kNoPage = -1;

// One tier's cached pages, as a forest in which a page's parent is the page before it. Holding an
// entry keeps its ancestors too. The owner supplies the page ids and takes them back.
// Deterministic. Not thread-safe.
class EntryTable {
 public:
  static constexpr int64_t kMaxCapacity = int64_t{1} << 28;

  enum class State : uint8_t { kPublished, kReserved, kAbandoned };

  // One cache line. After an entry has left, it stays readable until the next Insert.
  class alignas(64) Entry {
   public:
    const PageKey& key() const { return key_; }
    EntryId parent() const { return parent_; }
    bool held() const { return holds_ > 0; }
    // By one holder or one child, and no other.
    bool held_once() const { return holds_ == 1; }
    bool has_children() const { return children_ > 0; }

    // These three are the owner's. An entry starts published.
    PageId page;
    uint32_t note;
    State state;

   private:
    friend class EntryTable;

    bool used_;
    // Whether it had to pass over full buckets, and its place: bucket * kLanes + lane.
    bool displaced_;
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

  Entry& operator[](EntryId id) { return entries_[id]; }
  const Entry& operator[](EntryId id) const { return entries_[id]; }

  int64_t size() const { return size_; }
  int64_t evictable() const { return size_ - held_; }
  int64_t evictions() const { return evictions_; }

  // kNoEntry if there is none.
  EntryId Find(const PageKey& key) const;
  // Appends to `found` the entries of the leading keys that are published.
  void FindRun(absl::Span<const PageKey> keys, std::vector<EntryId>& found) const;
  // The entry of each key, or kNoEntry.
  std::vector<EntryId> FindAll(absl::Span<const PageKey> keys) const;

  // Adds `keys`, each the child of the one before, under `parent`, and appends their entries to
  // `added`. They are absent, and the table has room. The last starts with one hold. `pages` has a
  // page for each, or is empty if the owner sets them later.
  void Insert(EntryId parent, absl::Span<const PageKey> keys, absl::Span<const PageId> pages,
              uint32_t note, std::vector<EntryId>& added);
  // Puts an entry that has no parent under `parent`, unless that is its descendant. Both are held.
  void Adopt(EntryId root, EntryId parent);
  // Both ignore kNoEntry.
  void Hold(EntryId id);
  void Unhold(EntryId id);
  // Reports one request's entries, which are held, to the policy.
  void Use(absl::Span<const EntryId> chain);

  // How many entries to evict before taking `pages` from a tier with `free_pages`. With `keep_runs`
  // a full tier of small pages also keeps a few pages free. Each allocation cuts a run, and the cut
  // heals only if both sides are free at once, so without them runs would shrink for ever.
  int64_t Shortfall(int64_t pages, int64_t free_pages, bool keep_runs) const;
  // Removes `count <= evictable()` entries and lists them, each before its parent.
  std::vector<EntryId> Evict(int64_t count);
  // The same for all evictable entries, which the policy does not take for a lack of room.
  std::vector<EntryId> Clear();
  // Removes an entry that is not held and has no children.
  void Erase(EntryId id);

 private:
  // One cache line of the map from keys to entries. A key goes in the first bucket with room, from
  // its home on. Buckets are rarely full, so most calls take no branch that depends on the key.
  static constexpr int kLanes = 8;
  struct alignas(64) Bucket {
    // A byte for each lane: 0 if it is empty, or else 7 bits of the key's digest, plus 0x80.
    uint64_t tags;
    EntryId ids[kLanes];
    // How many entries passed over this bucket because it was full.
    int32_t passed;
  };
  struct Unmap {
    size_t bytes;
    void operator()(void* memory) const;
  };

  EntryTable() = default;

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
};

}  // namespace kvtier::internal
