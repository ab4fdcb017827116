#include "common/link_ceiling.h"

#include <algorithm>
#include <array>

#include "common/errors.h"

namespace kvtier::tools {
namespace {

// Long enough for a copy's fixed cost to vanish.
constexpr int64_t kCopyBytes = 256 * kMiB;

absl::StatusOr<double> CopyRate(const Device& device, const Buffer& to, const Buffer& from,
                                Stream stream) {
  // The first copy warms up, and keeps the stream busy while the others are queued.
  std::array<Event, 8> ends;
  for (Event& end : ends) {
    RETURN_IF_ERROR(device.Copy(to.data(), from.data(), kCopyBytes, stream));
    ASSIGN_OR_RETURN(end, device.Record(stream));
  }
  RETURN_IF_ERROR(ends.back().Await());
  std::array<absl::Duration, ends.size() - 1> times;
  for (size_t i = 0; i < times.size(); ++i) {
    ASSIGN_OR_RETURN(times[i], ends[i + 1].Since(ends[i]));
  }
  std::sort(times.begin(), times.end());
  return kCopyBytes / absl::ToDoubleSeconds(times[times.size() / 2]);
}

}  // namespace

absl::StatusOr<LinkCeiling> MeasureLinkCeiling(const Device& device, Stream stream) {
  ASSIGN_OR_RETURN(const Buffer on_device, device.Allocate(kCopyBytes));
  ASSIGN_OR_RETURN(const Buffer on_host, device.AllocatePinned(kCopyBytes));
  LinkCeiling ceiling;
  ASSIGN_OR_RETURN(ceiling.load, CopyRate(device, on_device, on_host, stream));
  ASSIGN_OR_RETURN(ceiling.backup, CopyRate(device, on_host, on_device, stream));
  return ceiling;
}

}  // namespace kvtier::tools
