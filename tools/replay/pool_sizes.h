#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "replay/model.h"
#include "replay/options.h"
#include "replay/workload.h"

namespace kvtier::tools::replay {

// The device pages that a running request has in a recurrent group: the state that a step reads,
// the one that it writes, and a snapshot.
inline constexpr int64_t kStatesOfARequest = 3;

// ModelGeometry::Split takes no more.
inline constexpr int64_t kMostDividedBytes = int64_t{1} << 50;

// The length that memory is divided for, or 0 for a model with one group.
absl::StatusOr<int64_t> SequenceTokens(const Options& options, const Model& model,
                                       Workload& workload);

// The device's pages, from the flags or by default.
absl::StatusOr<int64_t> DevicePages(const Options& options, const Model& model);

// Both divide the bytes of `pages`. InvalidArgument if those are too few for the states.
absl::StatusOr<std::vector<int64_t>> DivideDevice(const Options& options, const Model& model,
                                                  int64_t pages, int64_t sequence_tokens);
absl::StatusOr<std::vector<int64_t>> DivideHost(const Model& model, int64_t pages,
                                                int64_t sequence_tokens);

}  // namespace kvtier::tools::replay
