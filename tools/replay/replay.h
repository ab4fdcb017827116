#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "common/link_ceiling.h"
#include "kvtier/kv_cache.h"
#include "replay/engine.h"
#include "replay/model_kernel.h"
#include "replay/options.h"

namespace kvtier::tools::replay {

struct ReplayResult {
  std::string workload;
  std::string device;
  std::string device_description;
  EvictionPolicy eviction{};
  // From the first request to the last transfer's end.
  double seconds = 0;
  EngineCounts engine;
  CacheStats cache;
  CheckCounts checks{};
  // On a GPU only.
  std::optional<LinkCeiling> ceiling;

  int64_t hit_tokens() const {
    return cache.device.hit_tokens + cache.host.hit_tokens + cache.storage.hit_tokens;
  }
};

// Sets up the device, the pools and the cache, and plays the whole workload through them.
absl::StatusOr<ReplayResult> Replay(const Options& options, const KvGeometry& geometry);

}  // namespace kvtier::tools::replay
