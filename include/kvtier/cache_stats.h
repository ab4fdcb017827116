#pragma once

#include <cstdint>
#include <vector>

#include "kvtier/tier_stats.h"
#include "kvtier/transfer_engine.h"

namespace kvtier {

// One layer group's share of CacheStats. Hits are the whole cache's.
struct GroupStats {
  TierStats device;
  TierStats host;
  int64_t dropped_backups = 0;
};

// Counts of pages are sums over the layer groups.
struct CacheStats {
  // The sequences begun, and their prompts' tokens.
  int64_t requests = 0;
  int64_t input_tokens = 0;
  TierStats device;
  TierStats host;
  StorageStats storage;
  // Pages that were not backed up because every host page was held or the transfer was refused.
  int64_t dropped_backups = 0;
  // From the call that queued a transfer to its end.
  LatencyHistogram backup_latency;
  LatencyHistogram load_latency;
  // Bytes, busy time and run lengths in each direction.
  TransferStats transfers;
  std::vector<GroupStats> groups{};
  // How often a step, in some group, took device pages whose backup had not ended at Prepare. No
  // other step can have waited for room.
  int64_t backup_waits = 0;
};

}  // namespace kvtier
