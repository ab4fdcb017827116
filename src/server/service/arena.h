#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "core/memory_budget.h"
#include "server/wire/descriptor.h"

namespace kvtier::internal {

// The memory that the server shares: a file that no client can shrink. All of it is resident from
// the start, so that no later write can be short of memory.
class Arena {
 public:
  // Interleaved over the NUMA nodes unless one is named.
  static absl::StatusOr<Arena> Create(int64_t bytes, std::optional<int> numa_node,
                                      const MemoryGrant& grant);

  int fd() const { return file_.fd(); }
  std::byte* base() const { return memory_.get(); }
  int64_t bytes() const { return bytes_; }

 private:
  Arena(Descriptor file, std::shared_ptr<std::byte> memory, int64_t bytes)
      : file_(std::move(file)), memory_(std::move(memory)), bytes_(bytes) {}

  Descriptor file_;
  std::shared_ptr<std::byte> memory_;
  int64_t bytes_;
};

}  // namespace kvtier::internal
