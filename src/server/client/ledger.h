#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvtier/page_key.h"

namespace kvtier::internal {

// A cache's holds, or its reservations: the server's entry for each key. Those that were made on a
// server that has gone are *stale*. They are still ended by key, but that never reaches the next
// server, where it would end another job's. Not thread-safe.
class Ledger {
 public:
  void Add(std::vector<PageKey> keys, std::vector<int32_t> entries);
  // Ends one for each key, stale ones first, and returns the entries of the others. If a key has
  // none, it changes nothing and the error says that the key `is_not`.
  absl::StatusOr<std::vector<int32_t>> Remove(absl::Span<const PageKey> keys, const char* is_not);
  void MakeAllStale();
  // How many of `keys`, from the first, have no stale one.
  size_t CountFresh(absl::Span<const PageKey> keys) const;

 private:
  struct Batch {
    std::vector<PageKey> keys;
    std::vector<int32_t> entries;
  };
  struct Line {
    int32_t entry = 0;
    int64_t live = 0;
    int64_t stale = 0;
  };

  void FileBatches();

  // By their last key. Most are ended as they were made, and their keys never need a line each.
  std::unordered_multimap<PageKey, Batch, absl::Hash<PageKey>> batches_;
  absl::flat_hash_map<PageKey, Line> lines_;
  int64_t stale_ = 0;
};

}  // namespace kvtier::internal
