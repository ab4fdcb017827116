#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "kvtier/cache_stats.h"
#include "kvtier/transfer_engine.h"

namespace kvtier::internal {

// All that a cache learns from the completion thread. That thread never takes the cache's lock or
// touches its pages, so it cannot change an answer, block a caller or destroy the cache.
// Thread-safe.
class TransferMonitor : public std::enable_shared_from_this<TransferMonitor> {
 public:
  // Call this for each transfer, in the order in which they were queued.
  void Watch(const Transfer& transfer, Direction direction, absl::Time queued);
  // Waits for the transfers watched so far.
  absl::Status Drain(absl::Duration timeout);

  // The first failure, which is kept for good.
  absl::Status status() const;
  void Fail(const absl::Status& cause);

  LatencyHistogram latency(Direction direction) const;

 private:
  struct Lane {
    int64_t queued = 0;
    LatencyHistogram ended;
  };

  mutable std::mutex mutex_;
  std::condition_variable on_end_;
  std::array<Lane, 2> lanes_;
  absl::Status status_;
};

}  // namespace kvtier::internal
