#pragma once

#include <deque>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "cache/transfer_monitor.h"
#include "core/fence.h"
#include "core/mutex.h"
#include "kvtier/cache_ops.h"
#include "kvtier/transfer_engine.h"
#include "runtime/backend.h"

namespace kvtier::internal {

// A cache's way to its device, which all its layer groups share. It turns fences into waits of
// streams, and queued work into fences. The calls that start or find transfers need the cache's
// lock; the rest is thread-safe.
class DeviceLink {
 public:
  using Pages = absl::Span<const PageId>;

  static absl::StatusOr<std::unique_ptr<DeviceLink>> Create(Mutex& mutex, const Device& device);

  Backend& backend() const { return backend_; }
  const CacheOps& ops() const { return ops_; }
  TransferMonitor& monitor() const { return *monitor_; }
  // An error once the device has failed.
  absl::Status status() const { return monitor_->status(); }
  // A transfer runs behind the stream that it is given. The gates hold only the waits that
  // transfers need, so that neither they nor the caller's stream wait for each other's business.
  Stream backup_gate() const { return backup_gate_; }
  Stream load_gate() const { return load_gate_; }

  // Both queue a transfer behind `after`, which are events, and return its end.
  absl::StatusOr<FencePtr> Backup(const TransferEngine& engine, Pages from, Pages to,
                                  const FenceSet& after);
  absl::StatusOr<FencePtr> Load(const TransferEngine& engine, Pages from, Pages to,
                                const FenceSet& after);
  // The load with that end, whose readers can wait layer by layer. It may be null if that load has
  // ended, and is valid until the next call.
  const Transfer* FindLoad(const FencePtr& end) const;
  // Whether it is the end of a backup that is still queued or running.
  bool IsBackingUp(const FencePtr& end) const;

  // The point behind what `stream` holds, for callers that cannot report an error. If none can be
  // recorded, this waits for the stream instead and returns null.
  FencePtr RecordOrWait(Stream stream) const;

 private:
  DeviceLink(Mutex& mutex, CacheOps ops, OwnedStream backup_gate, OwnedStream load_gate);

  Mutex& mutex_;
  const CacheOps ops_;
  Backend& backend_;
  const OwnedStream backup_gate_;
  const OwnedStream load_gate_;
  const std::shared_ptr<TransferMonitor> monitor_ = std::make_shared<TransferMonitor>();
  // Oldest first, each with its end.
  std::deque<std::pair<FencePtr, Transfer>> loads_ ABSL_GUARDED_BY(mutex_);
  std::deque<FencePtr> backups_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::internal
