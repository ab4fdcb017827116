#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "core/mutex.h"
#include "staging/staging_ring.h"
#include "staging/table_ring.h"
#include "transfer/burst_queuer.h"
#include "transfer/completions.h"
#include "transfer/transfer_request.h"

namespace kvtier::internal {

// One direction's streams and staging. Its transfers run one after another, and may be between
// any pools of its device. Thread-safe.
class Lane {
 public:
  // The references outlive the lane.
  static absl::StatusOr<std::unique_ptr<Lane>> Create(Backend& backend, Completions& completions,
                                                      Direction direction,
                                                      const TransferEngineOptions& options);

  // Queues all of `request` behind `stream`. On an error, nothing of it is left running.
  // `topology` is read only during the call, but its pools must outlive the transfer.
  absl::StatusOr<Transfer> Submit(const Topology& topology, const TransferRequest& request,
                                  Stream stream);

  int64_t staging_bytes() const { return ring_.stage_bytes() * ring_.size(); }
  int64_t device_bytes() const { return staging_bytes() + table_bytes_; }

 private:
  // A transfer while its batches are being queued.
  struct Progress {
    EventPtr ready;  // the caller's stream at the call
    IndexFault* fault = nullptr;
    int64_t first_token = 0;
    LaneStats moved;
    QueuedTransfer queued;
  };

  Lane(Backend& backend, Completions& completions, const TransferEngineOptions& options,
       LaneStreams streams, StagingRing ring, TableRing tables);

  absl::Status QueueBatches(const Topology& topology, const TransferRequest& request,
                            const CheckedLists& lists, Progress& progress)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status QueueBatch(const Topology& topology, const TransferRequest& request,
                          const CheckedLists& lists, Progress& progress)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status UploadTables(const Plan& plan, const CheckedLists& lists, Stream stream,
                            LaunchContext& context) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Backend& backend_;
  Completions& completions_;
  const CopyPath path_;
  const int max_blocks_;
  const LaneStreams streams_;
  const StagingRing ring_;
  const int64_t table_bytes_;

  Mutex mutex_;
  TableRing tables_ ABSL_GUARDED_BY(mutex_);
  std::vector<uint64_t> seen_ ABSL_GUARDED_BY(mutex_);
  int last_link_ ABSL_GUARDED_BY(mutex_) = 0;
  EventPtr last_end_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::internal
