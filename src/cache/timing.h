#pragma once

#include <algorithm>
#include <bit>
#include <condition_variable>
#include <mutex>

#include "absl/time/time.h"
#include "kvtier/cache_stats.h"

namespace kvtier::internal {

inline void CountLatency(absl::Duration time, LatencyHistogram& histogram) {
  time = std::max(time, absl::ZeroDuration());
  const int bucket = std::bit_width(static_cast<uint64_t>(absl::ToInt64Microseconds(time)));
  ++histogram.counts[std::min(bucket, LatencyHistogram::kBuckets - 1)];
  histogram.sum += time;
}

// False if `done` is still false after `timeout`, which may be infinite.
template <typename Done>
bool WaitFor(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
             absl::Duration timeout, Done done) {
  // Far beyond any wait, and still within what a condition variable can add to the time.
  constexpr absl::Duration kLongest = absl::Hours(24 * 365 * 100);
  if (timeout <= absl::ZeroDuration()) return done();
  return changed.wait_for(lock, absl::ToChronoNanoseconds(std::min(timeout, kLongest)), done);
}

}  // namespace kvtier::internal
