#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "storage/valkey/valkey_exchange.h"

namespace kvtier::internal {

// BuiltInStore's claims on a server. A claim is an empty key with a time to live, which a script
// sets beside the page: in its hash slot, and behind a proxy on its server. Thread-safe.
class ValkeyClaims {
 public:
  // Both must outlive it.
  ValkeyClaims(ValkeyServers& servers, const ValkeyStoreOptions& options)
      : servers_(servers), options_(options) {}

  // These take the pages' names on the server.
  std::vector<absl::Status> Claim(const std::vector<std::string>& names, absl::Duration lease,
                                  absl::Time deadline);
  void Unclaim(const std::vector<std::string>& names, absl::Time deadline);

  // The server has just refused claims, so that asking would only cost a round trip.
  bool is_paused() const { return SteadyClock::now() < pause_end_.load(); }
  void Pause(const absl::Status& refusal);

 private:
  ValkeyBatch BatchFor(const std::vector<std::string>& names);

  ValkeyServers& servers_;
  const ValkeyStoreOptions& options_;
  std::atomic<SteadyClock::time_point> pause_end_{};
  std::atomic<SteadyClock::time_point> last_lease_end_{};
};

}  // namespace kvtier::internal
