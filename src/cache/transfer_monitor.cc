#include "cache/transfer_monitor.h"

#include "absl/time/clock.h"
#include "cache/timing.h"
#include "core/access.h"
#include "core/log.h"
#include "core/status.h"
#include "transfer/transfer_state.h"

namespace kvtier::internal {

void TransferMonitor::Watch(const Transfer& transfer, Direction direction, absl::Time queued) {
  Lane& lane = lanes_[static_cast<int>(direction)];
  {
    const std::lock_guard lock(mutex_);
    ++lane.queued;
  }
  Access::Impl(transfer)->OnEnd(
      [self = shared_from_this(), &lane, queued](const absl::Status& end) {
        if (!end.ok()) self->Fail(end);
        const std::lock_guard lock(self->mutex_);
        CountLatency(absl::Now() - queued, lane.ended);
        self->on_end_.notify_all();
      });
}

absl::Status TransferMonitor::Drain(absl::Duration timeout) {
  std::unique_lock lock(mutex_);
  const std::array<int64_t, 2> queued = {lanes_[0].queued, lanes_[1].queued};
  const auto ended = [&] {
    return lanes_[0].ended.count() >= queued[0] && lanes_[1].ended.count() >= queued[1];
  };
  if (WaitFor(on_end_, lock, timeout, ended)) return Unshared(status_);
  return absl::DeadlineExceededError("transfers are still running");
}

absl::Status TransferMonitor::status() const {
  const std::lock_guard lock(mutex_);
  return Unshared(status_);
}

void TransferMonitor::Fail(const absl::Status& cause) {
  const std::string message = absl::StrCat("the cache's device has failed: ", cause.message());
  {
    const std::lock_guard lock(mutex_);
    if (!status_.ok()) return;
    status_ = absl::Status(cause.code(), message);
  }
  Log(LogLevel::kError, message);
}

LatencyHistogram TransferMonitor::latency(Direction direction) const {
  const std::lock_guard lock(mutex_);
  return lanes_[static_cast<int>(direction)].ended;
}

}  // namespace kvtier::internal
