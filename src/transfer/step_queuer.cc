#include "transfer/step_queuer.h"

#include <algorithm>
#include <utility>

#include "core/status.h"
#include "transfer/tuning.h"

namespace kvtier::internal {

StepQueuer::StepQueuer(Backend& backend, const StagingRing& ring, Direction direction, int stage,
                       EventPtr start, const LaunchContext& context)
    : backend_(backend),
      ring_(ring),
      load_(direction == Direction::kLoad),
      start_(std::move(start)),
      context_(context),
      stage_(stage),
      started_(ring.size()),
      unjoined_(ring.size()) {
  started_[stage] = true;
}

absl::Status StepQueuer::Queue(const Step& step, const Step* next) {
  const EventPtr turn = std::exchange(link_free_, nullptr);
  if (turn) stage_ = (stage_ + 1) % ring_.size();
  const bool staged = step.path == CopyPath::kStaged;

  if (staged && !load_) {
    // The gather runs ahead of its turn, so nothing else orders it behind the start.
    if (!started_[stage_]) KVTIER_RETURN_IF_ERROR(backend_.Wait(stream(), start_));
    KVTIER_RETURN_IF_ERROR(QueueLaunches(step));
  }
  started_[stage_] = true;
  if (turn) KVTIER_RETURN_IF_ERROR(backend_.Wait(stream(), turn));
  KVTIER_RETURN_IF_ERROR(step.path == CopyPath::kMapped ? QueueLaunches(step) : QueueCopies(step));
  if (next != nullptr && (step.path != CopyPath::kMapped || next->path != CopyPath::kMapped)) {
    KVTIER_ASSIGN_OR_RETURN(link_free_, backend_.Record(stream(), Timing::kUntimed));
  }
  unjoined_[stage_] = staged && load_;
  return unjoined_[stage_] ? QueueLaunches(step) : absl::OkStatus();
}

absl::StatusOr<EventPtr> StepQueuer::Join(Timing timing) {
  for (int other = 0; other < ring_.size(); ++other) {
    if (other == stage_ || !unjoined_[other]) continue;
    KVTIER_ASSIGN_OR_RETURN(const EventPtr scattered,
                            backend_.Record(ring_[other].stream, Timing::kUntimed));
    KVTIER_RETURN_IF_ERROR(backend_.Wait(stream(), scattered));
    unjoined_[other] = false;
  }
  return backend_.Record(stream(), timing);
}

absl::Status StepQueuer::QueueCopies(const Step& step) {
  const uint64_t base =
      step.path == CopyPath::kStaged ? reinterpret_cast<uint64_t>(ring_[stage_].buffer) : 0;
  for (const DmaCopy& copy : step.copies) {
    auto* device = reinterpret_cast<std::byte*>(base + copy.device);
    auto* host = reinterpret_cast<std::byte*>(copy.host);
    KVTIER_RETURN_IF_ERROR(backend_.Copy(
        load_
            ? StridedCopy{device, host, copy.width, copy.rows, copy.device_pitch, copy.host_pitch}
            : StridedCopy{host, device, copy.width, copy.rows, copy.host_pitch, copy.device_pitch},
        stream()));
  }
  return absl::OkStatus();
}

absl::Status StepQueuer::QueueLaunches(const Step& step) {
  const bool staged = step.path == CopyPath::kStaged;
  const int blocks = staged ? kStagedBlocks : kMappedBlocks;
  for (auto [first_strip, args] : step.launches) {
    args.strips = context_.strips + first_strip;
    args.device.entries = context_.device_entries;
    args.host.entries = context_.host_entries;
    args.staging = staged ? ring_[stage_].buffer : nullptr;
    args.fault = context_.fault;
    args.fault_position_offset = context_.fault_position_offset;
    args.max_blocks = context_.max_blocks > 0 ? std::min(blocks, context_.max_blocks) : blocks;
    KVTIER_RETURN_IF_ERROR(backend_.Move(args, stream()));
  }
  return absl::OkStatus();
}

}  // namespace kvtier::internal
