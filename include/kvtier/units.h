#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

// Sizes and durations as URLs, flags and options spell them, in any case, and never negative.
// An error does not repeat `text`, which may be a secret: its message reads on from "... is ".
namespace kvtier {

// The nearest whole number of bytes to "4096", "1e9", "8 GB", "8GiB" or "1.5g". kB to PB count in
// thousands; KiB to PiB, and K to P, in 1,024s. "1,5GB" is refused as ambiguous.
absl::StatusOr<int64_t> ParseBytes(std::string_view text);

// From "500ms", "90 s", "10min", "1.5h", "1h30m", "7d", "2 weeks" or "inf". A day has 24 hours, and
// m is a minute. Only 0 needs no unit, so "1h30" is refused.
absl::StatusOr<absl::Duration> ParseDuration(std::string_view text);

}  // namespace kvtier
