#pragma once

#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "kvtier/transfer_engine.h"

namespace kvtier::internal {

using PoolPair = std::pair<DevicePool, HostPool>;

// An engine for each pair, of which there is at least one, all of one device. They share their
// lanes, staging and statistics, and each keeps all the pools.
absl::StatusOr<std::vector<TransferEngine>> CreateEngines(std::vector<PoolPair> pools,
                                                          const TransferEngineOptions& options);

}  // namespace kvtier::internal
