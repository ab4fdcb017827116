#pragma once

#include <array>
#include <atomic>
#include <random>
#include <shared_mutex>

#include "absl/functional/function_ref.h"
#include "cache/stand_in.h"
#include "support/faulty_device.h"

namespace kvtier::test {

inline constexpr BackupPolicy kBackupPolicies[] = {
    BackupPolicy::kWriteThrough, BackupPolicy::kWriteBack, BackupPolicy::kSelective,
    BackupPolicy::kExclusive};

// A hook for FaultyDevice. It fails one in a few of the device calls that a User can recover from.
absl::Status SometimesFail(const CallInfo& call);

// What the users of one cache share.
struct World {
  explicit World(KvCache shared_cache) : cache(std::move(shared_cache)) {}

  const KvCache cache;
  std::shared_mutex weights_mutex;
  int weights = 0;
  std::atomic<int> injected_failures = 0;
};

// Calls every operation at random, on two streams, with texts that overlap. An answer that a
// correct caller cannot get throws.
class User {
 public:
  static constexpr int kRequests = 4;

  User(World& world, uint64_t seed, int64_t scratch_bytes = kMiB);

  Stream stream(int i) const { return streams_[i]; }
  StandIn& engine() { return engine_; }
  // Every answer so far.
  const std::vector<std::string>& log() const { return log_; }

  // Runs at most one pass, of at most kRequests rows.
  void Act();

 private:
  int Below(int64_t bound) { return random_() % bound; }
  Tokens RandomText(int size);
  void Faulty(absl::FunctionRef<void()> work);
  // False for the errors that a correct caller can get.
  bool Accept(const absl::Status& status);
  void Begin(Request& request);
  void Fork(Request& request);
  void RunBatch();

  World& world_;
  StandIn engine_;
  std::mt19937 random_;
  std::mt19937 dice_;
  std::array<OwnedStream, 2> streams_;
  std::vector<Request> requests_;
  Prefix pin_;
  Prefetch aborted_;
  std::vector<std::string> log_;
};

}  // namespace kvtier::test
