#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kvtier/page_key.h"

namespace kvtier::internal {

// Remembers about a million recent pages, cached or not, to tell where a request parts from earlier
// ones. No tier is asked, so ranks agree whatever their stores have. A wrong answer only misplaces
// a resume point. Not thread-safe.
class Partings {
 public:
  // Records a request's keys. Returns how many there are up to the last that was seen before.
  int64_t Record(absl::Span<const PageKey> keys);

 private:
  // Empty until the first call.
  std::vector<uint32_t> tags_;
};

}  // namespace kvtier::internal
