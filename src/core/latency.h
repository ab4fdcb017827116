#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "absl/time/time.h"
#include "kvtier/tier_stats.h"

namespace kvtier::internal {

inline void CountLatency(absl::Duration time, LatencyHistogram& histogram) {
  time = std::max(time, absl::ZeroDuration());
  const int bucket = std::bit_width(static_cast<uint64_t>(absl::ToInt64Microseconds(time)));
  ++histogram.counts[std::min(bucket, LatencyHistogram::kBuckets - 1)];
  histogram.sum += time;
}

inline void AddLatencies(const LatencyHistogram& more, LatencyHistogram& histogram) {
  for (int i = 0; i < LatencyHistogram::kBuckets; ++i) histogram.counts[i] += more.counts[i];
  histogram.sum += more.sum;
}

}  // namespace kvtier::internal
