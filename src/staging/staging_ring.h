#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "runtime/backend.h"

namespace kvtier::internal {

// One lane's equal device buffers, which its staged bursts take in turn.
class StagingRing {
 public:
  // `stages` buffers of at most `stage_bytes`.
  static absl::StatusOr<StagingRing> Create(Backend& backend, int stages, int64_t stage_bytes);

  int size() const { return size_; }
  int64_t stage_bytes() const { return stage_bytes_; }
  std::byte* operator[](int stage) const { return memory_.get() + stage * stage_bytes_; }

 private:
  std::shared_ptr<std::byte> memory_;
  int size_ = 0;
  int64_t stage_bytes_ = 0;
};

}  // namespace kvtier::internal
