#include "cache/device_link.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "core/access.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

FencePtr EndOf(const Transfer& transfer) {
  const Event end = transfer;
  return Access::Impl(end);
}

}  // namespace

DeviceLink::DeviceLink(Mutex& mutex, CacheOps ops, OwnedStream backup_gate, OwnedStream load_gate)
    : mutex_(mutex),
      ops_(std::move(ops)),
      backend_(*Access::Impl(ops_.device())),
      backup_gate_(std::move(backup_gate)),
      load_gate_(std::move(load_gate)) {}

absl::StatusOr<std::unique_ptr<DeviceLink>> DeviceLink::Create(Mutex& mutex, const Device& device) {
  KVTIER_ASSIGN_OR_RETURN(CacheOps ops, CacheOps::Create(device));
  Backend& backend = *Access::Impl(device);
  KVTIER_ASSIGN_OR_RETURN(OwnedStream backup_gate,
                          backend.CreateStream(StreamPriority::kNormal, "kvtier backup gate"));
  KVTIER_ASSIGN_OR_RETURN(OwnedStream load_gate,
                          backend.CreateStream(StreamPriority::kNormal, "kvtier load gate"));
  return std::unique_ptr<DeviceLink>(
      new DeviceLink(mutex, std::move(ops), std::move(backup_gate), std::move(load_gate)));
}

absl::StatusOr<FencePtr> DeviceLink::Backup(const TransferEngine& engine, Pages from, Pages to,
                                            const FenceSet& after) {
  mutex_.AssertHeld();
  const absl::Time queued = absl::Now();
  KVTIER_RETURN_IF_ERROR(WaitInStream(backup_gate_, after));
  KVTIER_ASSIGN_OR_RETURN(const Transfer backup, engine.Backup(from, to, backup_gate_));
  monitor_->Watch(backup, Direction::kBackup, queued);
  while (!backups_.empty() && backups_.front()->Reached().value_or(true)) backups_.pop_front();
  return backups_.emplace_back(EndOf(backup));
}

bool DeviceLink::IsBackingUp(const FencePtr& end) const {
  mutex_.AssertHeld();
  return std::ranges::find(backups_, end) != backups_.end() && !end->Reached().value_or(true);
}

absl::StatusOr<FencePtr> DeviceLink::Load(const TransferEngine& engine, Pages from, Pages to,
                                          const FenceSet& after) {
  mutex_.AssertHeld();
  const absl::Time queued = absl::Now();
  KVTIER_RETURN_IF_ERROR(WaitInStream(load_gate_, after));
  KVTIER_ASSIGN_OR_RETURN(const Transfer load, engine.Load(from, to, load_gate_));
  monitor_->Watch(load, Direction::kLoad, queued);
  while (!loads_.empty() && loads_.front().first->Reached().value_or(true)) loads_.pop_front();
  return loads_.emplace_back(EndOf(load), load).first;
}

const Transfer* DeviceLink::FindLoad(const FencePtr& end) const {
  mutex_.AssertHeld();
  const auto found = std::find_if(loads_.rbegin(), loads_.rend(),
                                  [&](const auto& load) { return load.first == end; });
  return found == loads_.rend() ? nullptr : &found->second;
}

FencePtr DeviceLink::RecordOrWait(Stream stream) const {
  absl::Status status = backend_.CheckNotCapturing(stream);
  if (status.ok()) {
    if (auto end = backend_.Record(stream, Timing::kUntimed); end.ok()) return *std::move(end);
    status = backend_.Synchronize(stream);
  }
  // Pages whose last use is unknown must not be handed out again.
  if (!status.ok()) monitor_->Fail(status);
  return nullptr;
}

}  // namespace kvtier::internal
