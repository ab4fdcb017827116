#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "core/mutex.h"
#include "kvtier/transfer_engine.h"
#include "runtime/backend.h"

namespace kvtier::internal {

// One direction's totals. Thread-safe.
class LaneCounters {
 public:
  // `moved` has a transfer's bytes by path.
  void AddQueued(const LaneStats& moved, double host_pages, int64_t host_runs);
  void AddEnded(bool ok, absl::Duration busy_time);
  LaneStats Read() const;

 private:
  mutable Mutex mutex_;
  LaneStats stats_ ABSL_GUARDED_BY(mutex_);
  double host_pages_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t host_runs_ ABSL_GUARDED_BY(mutex_) = 0;
};

// What a lane knows of a transfer once all of it is queued.
struct QueuedTransfer {
  struct Arrival {
    int layers_end = 0;
    EventPtr event;
  };

  Direction direction = Direction::kBackup;
  LayerRange layers;
  int64_t bytes = 0;
  EventPtr start;
  EventPtr end;
  std::vector<Arrival> arrivals;  // of the groups of layers that come before `end`, in order
  uint64_t profiler_range = 0;

  // These two are valid until the transfer has its status.
  const IndexFault* fault = nullptr;
  LaneCounters* counters = nullptr;
  // For the message: the entries that the device list and the host list may have.
  int64_t device_limit = 0;
  int64_t host_limit = 0;
};

// What a Transfer handle points to. Whichever thread sees its end first settles its status.
// Thread-safe.
class TransferState {
 public:
  using Callback = std::function<void(const absl::Status&)>;

  explicit TransferState(QueuedTransfer queued) : queued_(std::move(queued)) {}

  const QueuedTransfer& queued() const { return queued_; }

  std::optional<absl::Status> Poll();
  absl::Status Await(absl::Duration timeout);

  // Runs `callback` once with the status: on the completion thread, or here if that thread is done
  // with this transfer. A transfer call may wait for that thread, so a callback must not wait for a
  // lock that is held across one.
  void OnEnd(Callback callback);
  // For the completion thread, once Poll has given a status.
  void RunCallbacks();

 private:
  absl::Status Settle(const absl::Status& device_status);

  const QueuedTransfer queued_;
  Mutex mutex_;
  std::optional<absl::Status> status_ ABSL_GUARDED_BY(mutex_);
  std::vector<Callback> callbacks_ ABSL_GUARDED_BY(mutex_);
  bool callbacks_ran_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace kvtier::internal
