#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/service/pins.h"

namespace kvtier::internal {

// The prefixes that a pool keeps for a stated time. The tier's lock guards it.
class Leases {
 public:
  Leases(PageTier& tier, int64_t quota) : tier_(tier), quota_(quota), pins_(tier) {}

  int64_t pages() const { return pins_.pages(); }

  // As HostCache::Lease.
  int64_t Set(const std::string& name, absl::Span<const PageKey> keys, absl::Duration time);
  // Ends those whose time is over by then.
  void Expire(absl::Time now);

 private:
  struct Lease {
    // The entries that are no parent of the next. Each keeps its ancestors.
    std::vector<EntryId> tips;
    absl::Time end;
  };

  void LetGo(const Lease& lease);

  PageTier& tier_;
  const int64_t quota_;
  Pins pins_;
  std::map<std::string, Lease> leases_;
  int64_t tips_ = 0;
  // None ends earlier.
  absl::Time first_end_ = absl::InfiniteFuture();
};

}  // namespace kvtier::internal
