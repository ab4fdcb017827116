#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/backend.h"

namespace kvtier::internal {

// One lane's device buffers. Each has a stream of its own and is touched on no other, so stream
// order alone keeps a buffer from being refilled before it has been drained. Not thread-safe.
class StagingRing {
 public:
  struct Stage {
    std::byte* buffer = nullptr;
    OwnedStream stream;
  };

  // `stages` buffers that share at most `bytes`. `name` labels the streams in profilers.
  static absl::StatusOr<StagingRing> Create(Backend& backend, int64_t bytes, int stages,
                                            const std::string& name);

  int size() const { return static_cast<int>(stages_.size()); }
  int64_t stage_bytes() const { return stage_bytes_; }
  const Stage& operator[](int i) const { return stages_[i]; }

 private:
  std::shared_ptr<std::byte> memory_;
  int64_t stage_bytes_ = 0;
  std::vector<Stage> stages_;
};

}  // namespace kvtier::internal
