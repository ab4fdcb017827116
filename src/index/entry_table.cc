#include "index/entry_table.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "core/status.h"
#include "kvtier/geometry.h"

namespace kvtier::internal {
namespace {

constexpr size_t kLookAhead = 16;
constexpr int64_t kBucketsPerEntry = 3;
// A page of this many tokens is long enough for DMA by itself.
constexpr int kLongPageTokens = 256;
constexpr int64_t kPagesPerSparePage = 128;
// The holds of an entry that has left.
constexpr int32_t kGone = -1;

// An engine's keys need not be random, so every byte counts.
uint64_t Digest(const PageKey& key) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  uint64_t words[PageKey::kBytes / 8];
  std::memcpy(words, key.bytes.data(), sizeof words);
  uint64_t digest = 0;
  for (const uint64_t word : words) {
    digest = (digest ^ word) * kOdd;
    digest ^= digest >> 32;
  }
  digest *= kOdd;
  return digest ^ (digest >> 29);
}

uint32_t Hash(uint64_t digest) { return digest >> 32; }

}  // namespace

static_assert(sizeof(EntryTable::Entry) == 64);

void EntryTable::Unmap::operator()(void* memory) const { munmap(memory, bytes); }

absl::StatusOr<EntryTable> EntryTable::Create(int64_t capacity, int page_size,
                                              EvictionPolicy policy) {
  KVTIER_RETURN_IF_ERROR(CheckRange("pages", capacity, 1, kMaxCapacity));
  KVTIER_RETURN_IF_ERROR(CheckRange("page_size", page_size, 1, KvGeometry::kMaxPageSize));
  KVTIER_RETURN_IF_ERROR(
      CheckRange("eviction", static_cast<int>(policy), 0, static_cast<int>(EvictionPolicy::kLru)));
  const auto no_memory = [&] {
    return absl::ResourceExhaustedError(
        absl::StrCat("there is no memory for an index of ", capacity, " pages"));
  };

  EntryTable table;
  if (page_size < kLongPageTokens) table.spare_pages_ = capacity / kPagesPerSparePage;
  table.bucket_count_ = capacity * kBucketsPerEntry;
  const size_t bytes = capacity * sizeof(Entry) + table.bucket_count_ * sizeof(Bucket);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return no_memory();
  // Buckets are reached at random, so small pages would cost a TLB miss each time.
  madvise(memory, bytes, MADV_HUGEPAGE);
  table.memory_ = {memory, {bytes}};
  table.entries_ = static_cast<Entry*>(memory);
  table.buckets_ = reinterpret_cast<Bucket*>(table.entries_ + capacity);
  try {
    table.evictor_ = MakeEvictor(policy, capacity, page_size);
  } catch (const std::bad_alloc&) {
    return no_memory();
  }
  return table;
}

EntryId EntryTable::Find(const PageKey& key) const {
  const uint32_t hash = Hash(Digest(key));
  for (uint32_t at = Home(hash); buckets_[at].id_plus_one != 0; at = Next(at)) {
    const EntryId id = buckets_[at].id_plus_one - 1;
    if (buckets_[at].hash == hash && entries_[id].key_ == key) return id;
  }
  return kNoEntry;
}

void EntryTable::FindRun(absl::Span<const PageKey> keys, std::vector<EntryId>& found) const {
  for (size_t i = 0; i < keys.size(); ++i) {
    LookAhead(keys, i);
    const EntryId id = Find(keys[i]);
    if (id == kNoEntry || entries_[id].state != State::kPublished) return;
    found.push_back(id);
  }
}

void EntryTable::LookAhead(absl::Span<const PageKey> keys, size_t i) const {
  if (i + kLookAhead >= keys.size()) return;
  __builtin_prefetch(&buckets_[Home(Hash(Digest(keys[i + kLookAhead])))]);
}

EntryId EntryTable::Insert(const PageKey& key, EntryId parent, PageId page) {
  EntryId id = first_free_;
  if (id == kNoEntry) {
    id = first_untouched_++;
  } else {
    first_free_ = entries_[id].children_;
  }
  const uint64_t digest = Digest(key);
  Entry& entry = entries_[id];
  entry.page = page;
  entry.note = 0;
  entry.state = State::kPublished;
  entry.used_ = false;
  entry.hash_ = Hash(digest);
  entry.parent_ = parent;
  entry.depth_ = 0;
  entry.holds_ = 1;
  entry.children_ = 0;
  entry.key_ = key;
  if (parent != kNoEntry) {
    Hold(parent);
    ++entries_[parent].children_;
    entry.depth_ = entries_[parent].depth_ + 1;
  }
  ++size_;
  ++held_;

  uint32_t at = Home(entry.hash_);
  while (buckets_[at].id_plus_one != 0) at = Next(at);
  buckets_[at] = {entry.hash_, id + 1};
  evictor_->OnInsert({.id = id, .parent = parent, .depth = entry.depth_, .digest = digest});
  return id;
}

void EntryTable::Hold(EntryId id) {
  for (; id != kNoEntry && entries_[id].holds_++ == 0; id = entries_[id].parent_) {
    ++held_;
    if (entries_[id].children_ == 0) evictor_->RemoveCandidate(id);
  }
}

void EntryTable::Unhold(EntryId id) {
  for (; id != kNoEntry && --entries_[id].holds_ == 0; id = entries_[id].parent_) {
    --held_;
    if (entries_[id].children_ == 0) evictor_->AddCandidate(id);
  }
}

void EntryTable::Use(absl::Span<const EntryId> chain) {
  if (chain.empty()) return;
  size_t hits = 0;
  while (hits < chain.size() && entries_[chain[hits]].used_) ++hits;
  for (const EntryId id : chain.subspan(hits)) entries_[id].used_ = true;
  evictor_->OnUse({.entries = chain,
                   .hits = static_cast<int64_t>(hits),
                   .first_depth = entries_[chain.front()].depth_});
}

int64_t EntryTable::Shortfall(int64_t pages, int64_t free_pages, bool keep_runs) const {
  const bool has_filled = pages > free_pages || evictions_ > 0;
  const int64_t spare = keep_runs && has_filled && pages > 0 ? spare_pages_ : 0;
  return std::clamp<int64_t>(pages + spare - free_pages, 0, evictable());
}

std::vector<EntryId> EntryTable::Evict(int64_t count) {
  std::vector<EntryId> victims(count);
  for (EntryId& id : victims) {
    id = evictor_->PopVictim();
    Unlink(id);
  }
  for (size_t i = 0; i < victims.size(); ++i) {
    if (i + kLookAhead < victims.size()) {
      __builtin_prefetch(&buckets_[Home(entries_[victims[i + kLookAhead]].hash_)]);
    }
    EraseBucket(victims[i]);
  }
  evictions_ += count;
  return victims;
}

std::vector<EntryId> EntryTable::Clear() {
  std::vector<EntryId> removed;
  for (EntryId leaf = 0; leaf < first_untouched_; ++leaf) {
    for (EntryId id = leaf;
         id != kNoEntry && entries_[id].holds_ == 0 && entries_[id].children_ == 0;
         id = entries_[id].parent_) {
      Erase(id);
      removed.push_back(id);
    }
  }
  return removed;
}

void EntryTable::Erase(EntryId id) {
  evictor_->RemoveCandidate(id);
  evictor_->OnErase(id);
  Unlink(id);
  EraseBucket(id);
}

void EntryTable::Unlink(EntryId id) {
  Entry& entry = entries_[id];
  entry.holds_ = kGone;
  entry.children_ = std::exchange(first_free_, id);
  --size_;
  if (entry.parent_ == kNoEntry) return;
  Entry& parent = entries_[entry.parent_];
  if (--parent.children_ == 0 && parent.holds_ == 0) evictor_->AddCandidate(entry.parent_);
}

// Closes the gap by moving later buckets back, so that churn leaves no tombstones.
void EntryTable::EraseBucket(EntryId id) {
  uint32_t gap = Home(entries_[id].hash_);
  while (buckets_[gap].id_plus_one != id + 1) gap = Next(gap);
  for (uint32_t at = Next(gap); buckets_[at].id_plus_one != 0; at = Next(at)) {
    // Distances wrap alike, whether round the table or round 2^32.
    if (at - Home(buckets_[at].hash) >= at - gap) {
      buckets_[gap] = buckets_[at];
      gap = at;
    }
  }
  buckets_[gap] = {};
}

}  // namespace kvtier::internal
