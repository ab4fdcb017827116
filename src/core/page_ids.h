#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "core/status.h"

namespace kvtier::internal {

// A server numbers the pages of its pools from here on.
inline constexpr int64_t kLowestSharedId = int64_t{1} << 32;

// OK for one of the `count` ids from `first` on. A shared pool takes another id that a server could
// have given for one of a pool that is gone, which is no fault of the caller's.
inline absl::Status CheckPageId(absl::string_view name, int64_t id, int64_t first, int64_t count) {
  absl::Status status = CheckRange(name, id, first, first + count - 1);
  if (status.ok() || first < kLowestSharedId || id < kLowestSharedId) return status;
  return absl::UnavailableError(
      absl::StrCat(name, " is ", id, ", which is of another pool, or of a server that has gone"));
}

}  // namespace kvtier::internal
