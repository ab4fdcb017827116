#pragma once

#include <cstdint>
#include <functional>
#include <ostream>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "kvtier/device.h"
#include "kvtier/kv_cache.h"

namespace kvtier::test {

struct StressOptions {
  // No round starts later than this, but the check of memory needs a few.
  absl::Duration time;
  // It fixes the caches, the calls and the order of faults, but not how threads interleave.
  uint64_t seed = 1;
  // The threads that call each of the four caches, and the turns of each in a round.
  int users = 3;
  int turns = 100;
  bool valkey = true;

  // For the tests of the checks. The first sees each page that a store delivers, on any thread, and
  // gives the read's result. The second sees each cache once its users have ended.
  std::function<absl::Status(absl::Span<std::byte> page)> on_fetch{};
  std::function<void(const KvCache& cache, bool closing)> after_round{};
};

// Runs caches with every tier under random calls and faults, and reports on `progress`. Fails on a
// wrong byte, a leaked page, growth in memory, a tier without a hit, or a kind of fault that never
// struck. A round that hangs aborts the process.
absl::Status RunStress(const Device& device, const StressOptions& options, std::ostream& progress);

}  // namespace kvtier::test
