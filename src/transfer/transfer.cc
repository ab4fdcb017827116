#include "kvtier/transfer.h"

#include <algorithm>
#include <utility>

#include "core/access.h"
#include "core/status.h"
#include "transfer/transfer_state.h"

namespace kvtier {
namespace internal {

void LaneCounters::AddQueued(const LaneStats& moved, double host_pages, int64_t host_runs) {
  const MutexLock lock(mutex_);
  ++stats_.transfers;
  stats_.direct_bytes += moved.direct_bytes;
  stats_.staged_bytes += moved.staged_bytes;
  stats_.mapped_bytes += moved.mapped_bytes;
  host_pages_ += host_pages;
  host_runs_ += host_runs;
  if (host_runs_ > 0) stats_.mean_run_pages = host_pages_ / host_runs_;
}

void LaneCounters::AddEnded(bool ok, absl::Duration busy_time) {
  const MutexLock lock(mutex_);
  stats_.failed_transfers += ok ? 0 : 1;
  stats_.busy_time += busy_time;
}

LaneStats LaneCounters::Read() const {
  const MutexLock lock(mutex_);
  return stats_;
}

std::optional<absl::Status> TransferState::Poll() {
  if (const MutexLock lock(mutex_); status_) return Unshared(*status_);
  const absl::StatusOr<bool> reached = queued_.end->Reached();
  if (reached.ok() && !*reached) return std::nullopt;
  return Settle(reached.status());
}

absl::Status TransferState::Await(absl::Duration timeout) {
  if (const MutexLock lock(mutex_); status_) return Unshared(*status_);
  absl::Status status = queued_.end->Await(timeout);
  return absl::IsDeadlineExceeded(status) ? status : Settle(status);
}

absl::Status TransferState::Settle(const absl::Status& device_status) {
  const MutexLock lock(mutex_);
  if (status_) return Unshared(*status_);
  status_ = Unshared(device_status);
  absl::Duration busy_time;
  if (device_status.ok()) {
    busy_time = queued_.end->Since(*queued_.start).value_or(absl::ZeroDuration());
    if (const IndexFault& fault = *queued_.fault; fault.list != 0) {
      const bool device = fault.list == kDeviceList;
      status_ = absl::OutOfRangeError(absl::StrCat(
          device ? "device" : "host", "[", fault.position, "] is ", fault.value,
          "; it must be from 0 to ", (device ? queued_.device_limit : queued_.host_limit) - 1,
          ". Pairs with such an index were skipped"));
    }
  }
  queued_.counters->AddEnded(status_->ok(), busy_time);
  return Unshared(*status_);
}

void TransferState::OnEnd(Callback callback) {
  absl::Status status;
  {
    const MutexLock lock(mutex_);
    if (!callbacks_ran_) return callbacks_.push_back(std::move(callback));
    status = Unshared(*status_);
  }
  callback(status);
}

void TransferState::RunCallbacks() {
  std::vector<Callback> callbacks;
  absl::Status status;
  {
    const MutexLock lock(mutex_);
    callbacks_ran_ = true;
    callbacks.swap(callbacks_);
    status = Unshared(*status_);
  }
  for (const Callback& callback : callbacks) callback(Unshared(status));
}

}  // namespace internal

absl::Status Transfer::Wait(Stream stream) const { return static_cast<Event>(*this).Wait(stream); }

absl::Status Transfer::WaitLayer(int layer, Stream stream) const {
  if (!impl_) return absl::OkStatus();
  const internal::QueuedTransfer& queued = impl_->queued();
  KVTIER_RETURN_IF_ERROR(
      internal::CheckRange("layer", layer, queued.layers.begin, queued.layers.end - 1));
  const auto arrival = std::find_if(queued.arrivals.begin(), queued.arrivals.end(),
                                    [&](const auto& group) { return layer < group.layers_end; });
  return internal::WaitOutsideCapture(
      stream, arrival == queued.arrivals.end() ? queued.end : arrival->event);
}

std::optional<absl::Status> Transfer::Poll() const {
  return impl_ ? impl_->Poll() : absl::OkStatus();
}

absl::Status Transfer::Await(absl::Duration timeout) const {
  return impl_ ? impl_->Await(timeout) : absl::OkStatus();
}

Transfer::operator Event() const {
  return impl_ ? internal::Access::Make<Event>(impl_->queued().end) : Event();
}

}  // namespace kvtier
