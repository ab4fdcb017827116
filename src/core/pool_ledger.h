#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace kvtier::internal {

// A file in which one user's processes list their host pools, since /proc tells neither whose
// memory is in use nor what is about to be. An entry lasts as long as the object that added it,
// and no longer than its process.
class PoolLedger {
 public:
  struct Entry {
    int64_t bytes = 0;
    int64_t ranks = 1;
    uint64_t container = 0;  // the same for processes that have the same limits
    int64_t filled_bytes = 0;
  };

  // Keeps everybody else from opening it until Add or destruction. Null if it cannot be used.
  static std::unique_ptr<PoolLedger> Open(const std::string& root);
  PoolLedger(const PoolLedger&) = delete;
  PoolLedger& operator=(const PoolLedger&) = delete;
  ~PoolLedger();

  std::vector<Entry> Others() const;
  // At most once. False if the file has no room.
  bool Add(const Entry& entry);
  // After Add. Thread-safe.
  void NoteFilled(int64_t bytes) const;

 private:
  explicit PoolLedger(int file) : file_(file) {}

  const int file_;
  int64_t offset_ = 0;  // of the entry
};

}  // namespace kvtier::internal
