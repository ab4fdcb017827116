#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "cache/cache_state.h"

namespace kvtier::internal {

// Gathers device pages into one backup. It lives under the cache's lock, and once anything has
// been added it must be started before the lock is let go.
class BackupBatch {
 public:
  explicit BackupBatch(CacheState& cache) : cache_(cache) {}

  // How many of `pages` more the host can take, after resident sequences, oldest first, have
  // yielded their pages as far as needed. The owner of `except` keeps its pages.
  int64_t FindRoom(int64_t pages, const Chain* except);
  // What FindRoom would answer, but nobody yields.
  int64_t ProbeRoom(int64_t pages, const Chain* except);

  // Extends `host` along `keys` with copies of the device entries `sources`, as far as there is
  // room. `host` is attached as far as it goes, and must stay in place until the start.
  void Add(Chain& host, absl::Span<const PageKey> keys, absl::Span<const EntryId> sources,
           bool may_displace);
  // Adds a sequence's pages from `first` on, which become its parked pages. There is room.
  void Park(SequenceState& sequence, int64_t first);

  // Queues the backup. An error undoes the additions.
  absl::Status Start();
  // The same, but an error only counts the pages as dropped.
  void StartOrDrop();

 private:
  absl::Status Queue();
  absl::StatusOr<Transfer> AllocateAndBackUp(std::vector<PageId>& pages);
  // Frees the host pages for one more piece.
  void AddPiece(int64_t pages);

  CacheState& cache_;
  // The new host entries, parents first. They have no pages until the start.
  std::vector<EntryId> entries_;
  // The device pages of `entries_`, then those to be parked.
  std::vector<PageId> sources_;
  std::vector<Write> source_writes_;
  // The length of each sequence's part of `sources_`.
  std::vector<int64_t> pieces_;
  // Each chain that was added to, and the end to which it grew, which the batch holds.
  std::vector<std::pair<Chain*, EntryId>> chains_;
  SequenceState* parking_ = nullptr;
};

// Backs up the device entries that have just been evicted, with the ancestors that the host lacks.
void WriteBack(CacheState& cache, absl::Span<const EntryId> victims);

}  // namespace kvtier::internal
