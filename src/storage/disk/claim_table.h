#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"

namespace kvtier::internal {

// The keys that some writer has claimed. Not thread-safe.
class ClaimTable {
 public:
  // False if the key has a claim whose lease still runs.
  bool TryClaim(std::string_view key, absl::Duration lease);
  void Unclaim(std::string_view key) { ends_.erase(std::string(key)); }

 private:
  absl::flat_hash_map<std::string, std::chrono::steady_clock::time_point> ends_;
  size_t next_sweep_ = 0;  // The size at which claims that ran out are forgotten.
};

}  // namespace kvtier::internal
