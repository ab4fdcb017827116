#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/link_ceiling.h"
#include "kvtier/kv_cache.h"
#include "replay/engine.h"
#include "replay/model.h"
#include "replay/model_kernel.h"
#include "replay/options.h"

namespace kvtier::tools::replay {

struct ReplayResult {
  std::string workload;
  WorkloadNotes notes{};
  std::string device;
  std::string device_description;
  EvictionPolicy eviction{};
  // In units of Model::page_bytes, and as they were divided for that length.
  int64_t device_pages = 0;
  int64_t host_pages = 0;
  std::vector<GroupPages> group_pages{};
  int64_t sequence_tokens = 0;
  // From the first request to the last transfer's end.
  double seconds = 0;
  EngineCounts engine;
  CacheStats cache;
  // For each layer group.
  std::vector<CheckCounts> checks{};
  // On a GPU only.
  std::optional<LinkCeiling> ceiling;

  int64_t hit_tokens() const {
    return cache.device.hit_tokens + cache.host.hit_tokens + cache.storage.hit_tokens;
  }
  // The first group's, which is a full one if the model has any.
  int64_t verified_pages() const { return static_cast<int64_t>(checks[0].verified_pages); }
  int64_t mismatched_pages() const;
};

// Sets up the device, the pools and the cache, and plays the whole workload through them.
absl::StatusOr<ReplayResult> Replay(const Options& options, const Model& model);

}  // namespace kvtier::tools::replay
