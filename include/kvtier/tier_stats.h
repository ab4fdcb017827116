#pragma once

#include <array>
#include <cstdint>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "kvtier/page_key.h"

namespace kvtier {

enum class Tier { kDevice, kHost };

// Bucket i counts times below 2^i microseconds that no earlier bucket counts. The last bucket also
// takes all longer times.
struct LatencyHistogram {
  static constexpr int kBuckets = 28;

  std::array<int64_t, kBuckets> counts{};
  absl::Duration sum;

  int64_t count() const { return std::accumulate(counts.begin(), counts.end(), int64_t{0}); }
};

struct TierStats {
  // Now. A page of the pool is free, evictable, or held by a handle or as padding.
  int64_t pages = 0;
  int64_t free_pages = 0;
  int64_t evictable_pages = 0;
  // Pages that a request can find, held or not.
  int64_t cached_pages = 0;

  // Totals since the cache was created. Hits count when their sequence begins.
  int64_t hit_tokens = 0;
  int64_t evictions = 0;
};

// A store, or one of a stack.
struct StoreLevelStats {
  // Its place, without any password, or "store N" for one of the engine's own.
  std::string name;
  // Now: its last write or its last read met an error. A miss is none, nor is a write that it
  // had room for only in part.
  bool failing = false;
  int64_t queued_pages = 0;
  // Since the cache was created: the pages that it refused or that were dropped on their way to it,
  // the calls that met an error, and the cause of the last.
  int64_t unstored_pages = 0;
  int64_t errors = 0;
  std::string last_error;
};

// Counts are of pages, and all zero without a store.
struct StorageStats {
  // Now: against StorageOptions::max_queued_pages and max_prefetch_pages.
  int64_t queued_pages = 0;
  int64_t prefetch_pages = 0;

  // Totals since the cache was created.
  int64_t hit_tokens = 0;
  // Pages that the store already had are not stored again, and are not counted. In a stack, a
  // page counts here if any store took it, and in `failed_stores` if any refused it.
  int64_t stored_pages = 0;
  // The queue was full, or the host lost them before their turn.
  int64_t dropped_stores = 0;
  // The store refused them, or did not answer.
  int64_t failed_stores = 0;
  int64_t fetched_pages = 0;
  // The store listed them but did not deliver them.
  int64_t failed_fetches = 0;
  // Of each batch that was put or got.
  LatencyHistogram store_latency;
  LatencyHistogram fetch_latency;
  // Nearest first. `queued_pages` above is the longest of their queues.
  std::vector<StoreLevelStats> levels;
};

// A page has entered or left a tier. Parents enter before their children and leave after them, so a
// host page whose ancestors only the device has is not reported until the host has them too.
struct CacheEvent {
  // Named as routers know them. kStored is for the device and the host, and not about storage.
  enum class Kind { kStored, kRemoved };

  Kind kind = Kind::kStored;
  Tier tier = Tier::kDevice;
  PageKey key;
  // Empty for a request's first page, and for the pages of windows and snapshots.
  std::optional<PageKey> parent;
  // A page has the same key in every layer group.
  int group = 0;
};

struct CacheEvents {
  // Oldest first.
  std::vector<CacheEvent> events;
  // How many older events overflowed the feed since it was last read. Unless it is 0, the reader's
  // picture of the cache is out of date.
  int64_t lost = 0;
};

}  // namespace kvtier
