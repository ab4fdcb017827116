#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>

#include "absl/status/statusor.h"
#include "runtime/backend.h"

namespace kvtier::internal {

// Room for the index lists and strips that kernels read: a ring in pinned memory, where they are
// written, and its twin on the device. Not thread-safe.
class TableRing {
 public:
  struct Section {
    std::byte* pinned = nullptr;
    std::byte* device = nullptr;
  };

  static absl::StatusOr<TableRing> Create(Backend& backend, int64_t bytes);

  int64_t bytes() const { return bytes_; }

  // `bytes` is at most half of the ring. Blocks while the room is in use.
  absl::StatusOr<Section> Acquire(int64_t bytes);
  // Keeps the section that was acquired last until `last_use`. Otherwise it is handed out again.
  void KeepUntil(EventPtr last_use);

 private:
  struct Kept {
    int64_t begin = 0;
    EventPtr last_use;
  };

  std::shared_ptr<std::byte> pinned_;
  std::shared_ptr<std::byte> device_;
  int64_t bytes_ = 0;
  // Positions grow for ever, and count modulo `bytes_` in memory.
  int64_t next_ = 0;
  int64_t acquired_end_ = 0;
  std::deque<Kept> kept_;
};

}  // namespace kvtier::internal
