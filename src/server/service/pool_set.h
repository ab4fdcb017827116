#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/mutex.h"
#include "kvtier/host_cache_server.h"
#include "server/service/arena.h"
#include "server/service/pool_plan.h"
#include "server/service/served_pool.h"
#include "server/wire/messages.h"

namespace kvtier::internal {

// A server's memory and stores, the pools that they are divided into, and the engines that are
// attached to those. Thread-safe. Its lock comes before a pool's.
class PoolSet {
 public:
  // One connection's part in an attachment.
  struct Member {
    std::string attachment;
    int process;
    std::shared_ptr<ServedPool> pool;
    wire::Grant grant;
  };

  // The options have been checked. `store` may be null.
  PoolSet(HostCacheServerOptions options, Arena arena, std::shared_ptr<PageStore> store);

  int memory_fd() const { return arena_.fd(); }
  PageStore* store() const { return store_.get(); }

  // Makes the pools that are missing.
  absl::StatusOr<Member> Join(const wire::JoinT& join, int process);
  // Its process can no longer reach the memory. The last to leave ends the attachment, whose holds
  // and reservations end with it.
  void Leave(const Member& member);
  // As HostCacheServer's.
  bool AwaitUnused(absl::Duration timeout);

  std::vector<std::shared_ptr<ServedPool>> pools() const;
  ServerStatus status() const;

 private:
  struct Placed {
    std::shared_ptr<ServedPool> pool;
    Extent extent;
    wire::Grant grant;
    int64_t engines = 0;
    absl::Time idle_since = absl::Now();
  };
  struct Attachment {
    // One for each member.
    std::multiset<int> processes;
    // The page sizes of its pools.
    std::set<int64_t> pools;
  };
  // By their pages' bytes.
  using Pools = std::map<int64_t, Placed>;

  absl::Status Provide(absl::Span<const wire::PoolRequest> requests, std::set<int64_t> own)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Those that may give way, but for `own`. The one that has been idle for longest comes first.
  std::vector<int64_t> IdlePools(const std::set<int64_t>& own) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status NoRoom(absl::Span<const wire::PoolRequest> missing, int64_t budget) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Placed> MakePool(const wire::PoolRequest& request, Extent extent)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const HostCacheServerOptions options_;
  const Arena arena_;
  const std::shared_ptr<PageStore> store_;

  mutable Mutex mutex_;
  Pools pools_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Attachment> attachments_ ABSL_GUARDED_BY(mutex_);
  // The last attachments that ended with pages. A process that comes back to one may have its ids.
  std::deque<std::string> dead_ ABSL_GUARDED_BY(mutex_);
  bool was_used_ ABSL_GUARDED_BY(mutex_) = false;
  int64_t next_id_ ABSL_GUARDED_BY(mutex_);
  Condition left_;
};

}  // namespace kvtier::internal
