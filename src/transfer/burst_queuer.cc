#include "transfer/burst_queuer.h"

#include <algorithm>
#include <utility>

#include "core/status.h"
#include "transfer/tuning.h"

namespace kvtier::internal {
namespace {

int BlocksFor(const MoveArgs& args) {
  if (args.staging != nullptr) return kStagedBlocks;
  if (args.packed) return kPackedMappedBlocks;
  return args.fragment_bytes > kShortFragmentBytes ? kMappedBlocks : 2 * kMappedBlocks;
}

}  // namespace

BurstQueuer::BurstQueuer(Backend& backend, const LaneStreams& streams, const StagingRing& ring,
                         Direction direction, int link, EventPtr start,
                         const LaunchContext& context)
    : backend_(backend),
      streams_(streams),
      ring_(ring),
      load_(direction == Direction::kLoad),
      start_(std::move(start)),
      context_(context),
      link_(link),
      drained_(ring.size()) {}

absl::Status BurstQueuer::Queue(const Burst& burst) {
  KVTIER_RETURN_IF_ERROR(TakeTurn(burst.path));
  if (burst.path == CopyPath::kDirect) return QueueCopies(burst, nullptr);
  if (burst.path == CopyPath::kMapped) return QueueLaunches(burst, nullptr, link_stream());
  staging_ = (staging_ + 1) % std::ssize(streams_.staging);
  const int stage = std::exchange(next_stage_, (next_stage_ + 1) % ring_.size());
  return load_ ? QueueStagedLoad(burst, ring_[stage], drained_[stage])
               : QueueStagedBackup(burst, ring_[stage], drained_[stage]);
}

absl::StatusOr<EventPtr> BurstQueuer::Join(Timing timing) {
  if (!last_scatter_) {
    return timing == Timing::kUntimed ? LinkDone() : backend_.Record(link_stream(), timing);
  }
  if (last_path_ != CopyPath::kStaged) {
    KVTIER_ASSIGN_OR_RETURN(const EventPtr link_done, LinkDone());
    KVTIER_RETURN_IF_ERROR(backend_.Wait(staging_stream(), link_done));
  } else if (timing == Timing::kUntimed) {
    return last_scatter_;
  }
  return backend_.Record(staging_stream(), timing);
}

absl::Status BurstQueuer::TakeTurn(CopyPath path) {
  const CopyPath last = std::exchange(last_path_, path);
  if (last != CopyPath::kAuto && ChangesLink(last, path)) {
    KVTIER_ASSIGN_OR_RETURN(const EventPtr turn, LinkDone());
    link_ = 1 - link_;
    KVTIER_RETURN_IF_ERROR(backend_.Wait(link_stream(), turn));
  }
  link_done_ = nullptr;
  return absl::OkStatus();
}

absl::StatusOr<EventPtr> BurstQueuer::LinkDone() {
  if (!link_done_) {
    KVTIER_ASSIGN_OR_RETURN(link_done_, backend_.Record(link_stream(), Timing::kUntimed));
  }
  return link_done_;
}

absl::Status BurstQueuer::QueueStagedLoad(const Burst& burst, std::byte* buffer,
                                          EventPtr& drained) {
  if (drained) KVTIER_RETURN_IF_ERROR(backend_.Wait(link_stream(), drained));
  KVTIER_RETURN_IF_ERROR(QueueCopies(burst, buffer));
  KVTIER_ASSIGN_OR_RETURN(const EventPtr filled, LinkDone());
  KVTIER_RETURN_IF_ERROR(backend_.Wait(staging_stream(), filled));
  KVTIER_RETURN_IF_ERROR(QueueLaunches(burst, buffer, staging_stream()));
  // The layers also need the scatters on the other stream, of which the one before is the last.
  static_assert(kScatterStreams == 2);
  if (burst.completes_layers != 0 && last_scatter_) {
    KVTIER_RETURN_IF_ERROR(backend_.Wait(staging_stream(), last_scatter_));
  }
  KVTIER_ASSIGN_OR_RETURN(drained, backend_.Record(staging_stream(), Timing::kUntimed));
  last_scatter_ = drained;
  return absl::OkStatus();
}

absl::Status BurstQueuer::QueueStagedBackup(const Burst& burst, std::byte* buffer,
                                            EventPtr& drained) {
  KVTIER_RETURN_IF_ERROR(backend_.Wait(staging_stream(), drained ? drained : start_));
  KVTIER_RETURN_IF_ERROR(QueueLaunches(burst, buffer, staging_stream()));
  KVTIER_ASSIGN_OR_RETURN(const EventPtr filled,
                          backend_.Record(staging_stream(), Timing::kUntimed));
  KVTIER_RETURN_IF_ERROR(backend_.Wait(link_stream(), filled));
  KVTIER_RETURN_IF_ERROR(QueueCopies(burst, buffer));
  KVTIER_ASSIGN_OR_RETURN(drained, LinkDone());
  return absl::OkStatus();
}

absl::Status BurstQueuer::QueueCopies(const Burst& burst, std::byte* buffer) {
  for (const DmaCopy& copy : burst.copies) {
    auto* device = reinterpret_cast<std::byte*>(reinterpret_cast<uint64_t>(buffer) + copy.device);
    auto* host = reinterpret_cast<std::byte*>(copy.host);
    KVTIER_RETURN_IF_ERROR(backend_.Copy(
        load_
            ? StridedCopy{device, host, copy.width, copy.rows, copy.device_pitch, copy.host_pitch}
            : StridedCopy{host, device, copy.width, copy.rows, copy.host_pitch, copy.device_pitch},
        link_stream()));
  }
  return absl::OkStatus();
}

absl::Status BurstQueuer::QueueLaunches(const Burst& burst, std::byte* buffer, Stream stream) {
  for (auto [first_strip, args] : burst.launches) {
    args.strips = context_.strips + first_strip;
    args.device.entries = context_.device_entries;
    args.host.entries = context_.host_entries;
    args.staging = buffer;
    args.fault = context_.fault;
    args.fault_position_offset = context_.fault_position_offset;
    args.max_blocks = BlocksFor(args);
    if (context_.max_blocks > 0) args.max_blocks = std::min(args.max_blocks, context_.max_blocks);
    KVTIER_RETURN_IF_ERROR(backend_.Move(args, stream));
  }
  return absl::OkStatus();
}

}  // namespace kvtier::internal
