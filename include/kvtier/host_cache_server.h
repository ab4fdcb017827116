#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kvtier/page_index.h"
#include "kvtier/tier_stats.h"

// The server behind HostCache, as the kvtier command runs it and asks it. docs/server.md is the
// manual.
namespace kvtier {

namespace internal {
class Server;
}

struct HostCacheServerOptions {
  // Its folder must exist.
  std::string socket{};
  // Of all pools' pages. They are taken from the machine at the start.
  int64_t bytes = 0;
  // As OpenStore takes them, nearest first.
  std::vector<std::string> stores{};
  // A group, by name or number, that may connect beside the server's own user.
  std::string group{};
  // Empty to interleave the memory over all nodes.
  std::optional<int> numa_node{};
  EvictionPolicy eviction = EvictionPolicy::kLearned;
  // The part of `bytes` that one engine's pools may take.
  double engine_share = 1;
  // The part of a pool that one attachment may hold or have reserved, ancestors included. Empty
  // stands for half, or 256 MiB if that is more.
  std::optional<double> hold_share{};
  // The part of a pool that all leases together may keep.
  double lease_share = 0.25;
  // A pool that has had no engine for so long gives way to a new one that needs its room.
  absl::Duration idle_time = absl::Minutes(30);
};

// What the pool's policy makes of the recent requests that engines have touched.
struct HitRatioEstimate {
  double with_half = 0;
  double as_it_is = 0;
  double with_twice = 0;
};

// Counts are of pages.
struct ServedPoolStatus {
  int64_t page_bytes = 0;
  int64_t bytes = 0;
  int64_t engines = 0;

  int64_t pages = 0;
  int64_t free_pages = 0;
  // Those that cannot be evicted now, and those of them that leases keep.
  int64_t held_pages = 0;
  int64_t leased_pages = 0;

  // Totals since the pool was made. The first hold of a fetched page is a hit in a store.
  int64_t requested_pages = 0;
  int64_t memory_hits = 0;
  int64_t store_hits = 0;
  int64_t evictions = 0;
  int64_t stored_pages = 0;
  int64_t fetched_pages = 0;

  // Empty before the first request.
  std::optional<HitRatioEstimate> hit_ratio{};
};

// An attachment.
struct EngineStatus {
  std::string attachment;
  // As the server sees them: 0 for one in another container.
  std::vector<int> processes;
  // Held or reserved, in all pools.
  int64_t held_pages = 0;
};

struct ServerStatus {
  int64_t bytes = 0;
  // What no pool has.
  int64_t spare_bytes = 0;
  std::vector<ServedPoolStatus> pools;
  std::vector<EngineStatus> engines;
  // Nearest first, and summed over the pools.
  std::vector<StoreLevelStats> stores;
};

// Thread-safe. Copies share the server, which stops when the last is dropped.
class HostCacheServer {
 public:
  // Returns once it is ready. AlreadyExists if a server runs on that socket, and ResourceExhausted
  // if the machine or its container lacks the memory.
  static absl::StatusOr<HostCacheServer> Start(const HostCacheServerOptions& options);

  // Waits until an engine has asked to attach, and none is attached. False if that has not happened
  // in time.
  bool AwaitUnused(absl::Duration timeout) const;
  // Drops the clients, and waits until the pages on their way to the stores have been written.
  // DeadlineExceeded says how many were left.
  absl::Status Stop(absl::Duration timeout) const;

 private:
  explicit HostCacheServer(std::shared_ptr<internal::Server> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<internal::Server> impl_;
};

// Both ask the server on `socket`. Unavailable if there is none, or it is stopping, or it is still
// starting after half of `timeout`.
absl::StatusOr<ServerStatus> GetServerStatus(const std::string& socket,
                                             absl::Duration timeout = absl::Seconds(10));

struct ClearedPages {
  int64_t removed = 0;
  // In use by an engine, or on their way to a store.
  int64_t kept = 0;
};

// Ends all leases and fetches, and removes from memory every page that is not in use. The stores
// keep theirs.
absl::StatusOr<ClearedPages> ClearServer(const std::string& socket,
                                         absl::Duration timeout = absl::Seconds(10));

}  // namespace kvtier
