#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <random>
#include <string>

#include "cache/random_user.h"

namespace kvtier::test {

// Totals of a run, which all its machines add to.
struct Tally {
  std::atomic<int64_t> calls = 0;
  // Tokens.
  std::atomic<int64_t> device_hits = 0;
  std::atomic<int64_t> host_hits = 0;
  std::atomic<int64_t> storage_hits = 0;
  // Pages.
  std::atomic<int64_t> disk_hits = 0;
  std::atomic<int64_t> valkey_hits = 0;

  std::atomic<int64_t> device_faults = 0;
  std::atomic<int64_t> store_faults = 0;
};

// Sees each page that a store has delivered, on any thread, and gives the read's result.
using FetchHook = std::function<absl::Status(absl::Span<std::byte> page)>;

struct MachineSpec {
  // Its store is filled in.
  CacheSpec cache;
  std::string directory;
  // Empty for none.
  std::string valkey_url;
  uint64_t seed = 0;
  FetchHook on_fetch;
};

// One cache over a disk of its own and a shared server, both of which fail now and then.
class Machine {
 public:
  Machine(const Device& device, MachineSpec spec, Tally& tally);

  const KvCache& cache() const { return world_->cache; }

  // One user's calls. Fails on a wrong byte or an unexpected answer. Thread-safe.
  absl::Status Play(uint64_t seed, int turns);
  // Flips a bit somewhere in the disk store's segments. Thread-safe.
  void DamageDisk(std::mt19937_64& random) const;

  // Each fails on a leaked page, and needs the users to have ended. Empty waits for the background
  // work and clears the cache. Close drops the cache in the middle of that work.
  absl::Status Empty();
  absl::Status Close();

 private:
  void CountHits();

  const std::string directory_;
  Tally& tally_;
  std::optional<World> world_;
  CacheStats counted_;
};

}  // namespace kvtier::test
