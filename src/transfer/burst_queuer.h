#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "absl/status/statusor.h"
#include "staging/staging_ring.h"
#include "transfer/plan.h"

namespace kvtier::internal {

struct LaneStreams {
  // For all that crosses the link.
  std::array<OwnedStream, 2> link;
  // For gathers and scatters, which take them in turn. They wait for the model's running kernel,
  // and must not hold up the link meanwhile.
  std::vector<OwnedStream> staging;
};

// What a plan's launches lack.
struct LaunchContext {
  const Strip* strips = nullptr;
  const void* device_entries = nullptr;
  const void* host_entries = nullptr;
  IndexFault* fault = nullptr;
  int32_t fault_position_offset = 0;
  int max_blocks = 0;  // the caller's cap, or 0
};

// Queues one plan's bursts on a lane's streams.
//
// Bursts that use the copy engine take the two link streams in turn, each behind the copies of the
// one before. The link then serves one burst at a time, and the model's own small copies get in
// between. On one stream they would wait for the whole queue.
class BurstQueuer {
 public:
  // `start` was recorded on `streams.link[link]`, behind every earlier use of `ring`. All bursts
  // run behind it.
  BurstQueuer(Backend& backend, const LaneStreams& streams, const StagingRing& ring,
              Direction direction, int link, EventPtr start, const LaunchContext& context);

  absl::Status Queue(const Burst& burst);
  // The point behind all bursts so far. The last of them completes layers.
  absl::StatusOr<EventPtr> Join(Timing timing);

  // The link stream that the last burst took.
  int link() const { return link_; }

 private:
  Stream link_stream() const { return streams_.link[link_]; }
  Stream staging_stream() const { return streams_.staging[staging_]; }
  absl::Status TakeTurn(CopyPath path);
  // The point behind all that the link has been given.
  absl::StatusOr<EventPtr> LinkDone();
  absl::Status QueueStagedLoad(const Burst& burst, std::byte* buffer, EventPtr& drained);
  absl::Status QueueStagedBackup(const Burst& burst, std::byte* buffer, EventPtr& drained);
  // `buffer` is null for a burst that is not staged.
  absl::Status QueueCopies(const Burst& burst, std::byte* buffer);
  absl::Status QueueLaunches(const Burst& burst, std::byte* buffer, Stream stream);

  Backend& backend_;
  const LaneStreams& streams_;
  const StagingRing& ring_;
  const bool load_;
  const EventPtr start_;
  const LaunchContext context_;
  int link_;
  int staging_ = 0;
  CopyPath last_path_ = CopyPath::kAuto;  // until the first burst
  EventPtr link_done_;                    // if it has been recorded since the last burst
  EventPtr last_scatter_;
  // For each buffer that has been used, the point from which it may be filled again.
  std::vector<EventPtr> drained_;
  int next_stage_ = 0;
};

}  // namespace kvtier::internal
