#pragma once

#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "replay/workload.h"

namespace kvtier::tools::replay {

// Tells from the prompts alone which conversation each request is of: the one that first had its
// longest known prefix. It begins a new one if no prefix is known, or if that prefix has already
// gone on in two different ways, as a system prompt does. Keeps up to 60 bytes a distinct block.
class Conversations {
 public:
  explicit Conversations(int64_t block_tokens) : block_tokens_(block_tokens) {}

  // Call it once for each request, in order. Conversations are numbered from 0 as they begin.
  int64_t Of(const Request& request);

  int64_t count() const { return count_; }

 private:
  // A run of whole blocks at the start of a prompt.
  struct Prefix {
    int64_t conversation = 0;  // The first that had it.
    int64_t branches = 0;      // How many different blocks have followed it.
  };

  int64_t block_tokens_;
  absl::flat_hash_map<uint64_t, Prefix> prefixes_;  // By a hash of their tokens.
  int64_t count_ = 0;
};

}  // namespace kvtier::tools::replay
