#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"

namespace kvtier::internal {

// `rows` pieces of `width` bytes, in either direction. The pitches matter only if there are
// several.
struct DmaCopy {
  uint64_t device = 0;  // an address, or an offset into a staging buffer
  uint64_t host = 0;
  int64_t width = 0;
  int64_t rows = 1;
  int64_t device_pitch = 0;
  int64_t host_pitch = 0;
};

// Appends `copy` in the cheapest form that a copy engine takes. With `may_join`, a single row that
// continues the last copy's pattern becomes a row of it.
void AppendCopy(DmaCopy copy, bool may_join, std::vector<DmaCopy>& copies);

// Cuts `copies` so that none crosses one of the ascending host addresses in `ends`.
void SplitAtRegistrations(absl::Span<const uint64_t> ends, std::vector<DmaCopy>& copies);

}  // namespace kvtier::internal
