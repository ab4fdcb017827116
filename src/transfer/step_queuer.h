#pragma once

#include <cstddef>
#include <vector>

#include "absl/status/statusor.h"
#include "staging/staging_ring.h"
#include "transfer/plan.h"

namespace kvtier::internal {

// What a plan's launches lack.
struct LaunchContext {
  const Strip* strips = nullptr;
  const void* device_entries = nullptr;
  const void* host_entries = nullptr;
  IndexFault* fault = nullptr;
  int32_t fault_position_offset = 0;
  int max_blocks = 0;  // the caller's cap, or 0
};

// Queues one plan's steps on a ring's streams.
//
// Steps that use the copy engine take the streams in turn, each behind the copies of the one
// before. The link then serves one step at a time, a gather or scatter overlaps its neighbours'
// copies, and the model's own small copies get in between. On one stream they would wait for the
// whole queue.
class StepQueuer {
 public:
  // `start` was recorded on the stream of `stage`, and all steps run behind it.
  StepQueuer(Backend& backend, const StagingRing& ring, Direction direction, int stage,
             EventPtr start, const LaunchContext& context);

  // `next` is the step that will follow, if any.
  absl::Status Queue(const Step& step, const Step* next);
  // The point behind all steps so far. It is on the stream of stage().
  absl::StatusOr<EventPtr> Join(Timing timing);

  int stage() const { return stage_; }

 private:
  Stream stream() const { return ring_[stage_].stream; }
  absl::Status QueueCopies(const Step& step);
  absl::Status QueueLaunches(const Step& step);

  Backend& backend_;
  const StagingRing& ring_;
  const bool load_;
  const EventPtr start_;
  const LaunchContext context_;
  int stage_;
  // Set when the next step changes streams: the link is free for it from here.
  EventPtr link_free_;
  std::vector<bool> started_;
  // The stages with a scatter that no later step is ordered behind.
  std::vector<bool> unjoined_;
};

}  // namespace kvtier::internal
