#include "kvtier/cache_stats.h"

#include <numeric>

namespace kvtier {

int64_t LatencyHistogram::count() const {
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

absl::Duration LatencyHistogram::Quantile(double quantile) const {
  const double rank = quantile * count();
  absl::Duration bound;
  int64_t seen = 0;
  for (int bucket = 0; bucket < kBuckets; ++bucket) {
    if (counts[bucket] == 0) continue;
    bound = absl::Microseconds(int64_t{1} << bucket);
    seen += counts[bucket];
    if (seen >= rank) break;
  }
  return bound;
}

}  // namespace kvtier
