#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace kvtier::internal {

// A file in which one user's processes list their host pools, since /proc tells neither whose
// memory is in use nor what is about to be. An entry lasts as long as the object that added it,
// and no longer than its process. Where the file cannot be used, it lists nothing.
class PoolLedger {
 public:
  struct Entry {
    int64_t bytes = 0;
    int64_t ranks = 1;
    uint64_t container = 0;  // the same for processes that have the same limits
    int64_t filled_bytes = 0;
  };

  struct Listing {
    std::vector<Entry> entries;
    // Whether all pools for the given number of ranks are there, of those who share the folder.
    bool has_all_ranks = false;
  };

  // Keeps everybody else from opening it until Add or destruction.
  explicit PoolLedger(const std::string& root);
  PoolLedger(const PoolLedger&) = delete;
  PoolLedger& operator=(const PoolLedger&) = delete;
  ~PoolLedger();

  Listing Others(int ranks) const;
  // At most once.
  void Add(const Entry& entry);
  // After Add. Thread-safe.
  void NoteFilled(int64_t bytes) const;

 private:
  const int folder_;    // negative if it cannot be used
  const int file_;      // likewise
  int64_t offset_ = 0;  // of the entry; 0 if there is none
};

}  // namespace kvtier::internal
