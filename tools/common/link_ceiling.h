#pragma once

#include "absl/status/statusor.h"
#include "kvtier/device.h"

namespace kvtier::tools {

// The rate of a plain copy between pinned and device memory, in bytes a second.
struct LinkCeiling {
  double load = 0;
  double backup = 0;
};

// The median of several copies each way, one direction at a time. Needs an idle device.
absl::StatusOr<LinkCeiling> MeasureLinkCeiling(const Device& device, Stream stream);

}  // namespace kvtier::tools
