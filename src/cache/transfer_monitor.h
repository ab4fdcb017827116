#pragma once

#include <array>
#include <memory>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "core/backlog.h"
#include "core/mutex.h"
#include "kvtier/tier_stats.h"
#include "kvtier/transfer_engine.h"

namespace kvtier::internal {

// All that a cache learns from the completion thread. That thread never takes the cache's lock or
// touches its pages, so it cannot change an answer, block a caller or destroy the cache.
// Thread-safe.
class TransferMonitor : public std::enable_shared_from_this<TransferMonitor> {
 public:
  void Watch(const Transfer& transfer, Direction direction, absl::Time queued);
  // Waits for the transfers watched so far.
  absl::Status Drain(absl::Duration timeout) const;

  // The first failure, which is kept for good.
  absl::Status status() const;
  void Fail(const absl::Status& cause);

  LatencyHistogram latency(Direction direction) const;

 private:
  Backlog running_{"transfers"};
  mutable Mutex mutex_;
  std::array<LatencyHistogram, 2> latencies_ ABSL_GUARDED_BY(mutex_);
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::internal
