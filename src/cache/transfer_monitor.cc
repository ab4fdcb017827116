#include "cache/transfer_monitor.h"

#include "absl/time/clock.h"
#include "core/access.h"
#include "core/latency.h"
#include "core/log.h"
#include "core/status.h"
#include "transfer/transfer_state.h"

namespace kvtier::internal {

void TransferMonitor::Watch(const Transfer& transfer, Direction direction, absl::Time queued) {
  Access::Impl(transfer)->OnEnd([self = weak_from_this().lock(), ticket = running_.Begin(),
                                 direction, queued](const absl::Status& end) {
    if (!end.ok()) self->Fail(end);
    const MutexLock lock(self->mutex_);
    CountLatency(absl::Now() - queued, self->latencies_[static_cast<int>(direction)]);
  });
}

absl::Status TransferMonitor::Drain(absl::Duration timeout) const {
  KVTIER_RETURN_IF_ERROR(running_.SoFar()->Await(timeout));
  return status();
}

absl::Status TransferMonitor::status() const {
  const MutexLock lock(mutex_);
  return Unshared(status_);
}

void TransferMonitor::Fail(const absl::Status& cause) {
  const std::string message = absl::StrCat("the cache's device has failed: ", cause.message());
  {
    const MutexLock lock(mutex_);
    if (!status_.ok()) return;
    status_ = absl::Status(cause.code(), message);
  }
  Log(LogLevel::kError, message);
}

LatencyHistogram TransferMonitor::latency(Direction direction) const {
  const MutexLock lock(mutex_);
  return latencies_[static_cast<int>(direction)];
}

}  // namespace kvtier::internal
