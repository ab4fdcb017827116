#include <memory>
#include <utility>

#include "absl/time/clock.h"
#include "core/memory_budget.h"
#include "core/status.h"
#include "kvtier/host_cache_server.h"
#include "kvtier/stores.h"
#include "server/service/listener.h"
#include "server/service/pool_set.h"
#include "server/service/reception.h"
#include "storage/store_url.h"

namespace kvtier {
namespace internal {

// Members go in reverse order. The socket goes last, so that the next server finds the stores and
// the memory free.
class Server {
 public:
  static absl::StatusOr<std::shared_ptr<Server>> Start(const HostCacheServerOptions& options);

  bool AwaitUnused(absl::Duration timeout) { return pools_->AwaitUnused(timeout); }
  absl::Status Stop(absl::Duration timeout);

 private:
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<PoolSet> pools_;
  std::unique_ptr<Reception> reception_;
};

namespace {

// The clients of the server before give its memory back within this time.
constexpr absl::Duration kMemoryPatience = absl::Seconds(10);

absl::Status CheckShare(const char* name, double share, bool may_be_zero) {
  if ((share > 0 || (may_be_zero && share == 0)) && share <= 1) return absl::OkStatus();
  return InvalidArgument(name, " is ", share, "; it must be ", may_be_zero ? "at least" : "above",
                         " 0 and at most 1");
}

absl::Status CheckOptions(const HostCacheServerOptions& options) {
  KVTIER_RETURN_IF_ERROR(CheckRange("the size in bytes", options.bytes, 1, int64_t{1} << 52));
  KVTIER_RETURN_IF_ERROR(CheckRange("eviction", static_cast<int>(options.eviction), 0,
                                    static_cast<int>(EvictionPolicy::kLru)));
  KVTIER_RETURN_IF_ERROR(CheckShare("the engine share", options.engine_share, false));
  KVTIER_RETURN_IF_ERROR(CheckShare("the hold share", options.hold_share.value_or(1), false));
  KVTIER_RETURN_IF_ERROR(CheckShare("the lease share", options.lease_share, true));
  if (options.idle_time < absl::ZeroDuration()) {
    return InvalidArgument("the idle time is ", absl::FormatDuration(options.idle_time),
                           "; it must not be negative");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<PageStore>> OpenStores(const std::vector<std::string>& urls) {
  std::vector<std::shared_ptr<PageStore>> stores;
  for (const std::string& url : urls) {
    KVTIER_ASSIGN_OR_RETURN(const StoreOptions options, ParseStoreUrl(url));
    KVTIER_ASSIGN_OR_RETURN(stores.emplace_back(), OpenDiskOrValkey(options));
  }
  if (stores.size() > 1) return StackStores(std::move(stores));
  return stores.empty() ? nullptr : stores.front();
}

}  // namespace

absl::StatusOr<std::shared_ptr<Server>> Server::Start(const HostCacheServerOptions& options) {
  KVTIER_RETURN_IF_ERROR(CheckOptions(options));
  auto server = std::make_shared<Server>();
  KVTIER_ASSIGN_OR_RETURN(server->listener_, Listener::Open(options.socket, options.group));
  KVTIER_ASSIGN_OR_RETURN(server->reception_, Reception::Start(server->listener_->fd()));
  KVTIER_ASSIGN_OR_RETURN(const MemoryGrant grant,
                          AwaitMemory("the server", options.bytes, kMemoryPatience));
  KVTIER_ASSIGN_OR_RETURN(std::shared_ptr<PageStore> store, OpenStores(options.stores));
  KVTIER_ASSIGN_OR_RETURN(Arena arena, Arena::Create(options.bytes, options.numa_node, grant));
  server->pools_ = std::make_unique<PoolSet>(options, std::move(arena), std::move(store));
  server->reception_->Open(*server->pools_);
  return server;
}

absl::Status Server::Stop(absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  reception_->Close();
  bool drained = true;
  for (const std::shared_ptr<ServedPool>& pool : pools_->pools()) {
    drained &= pool->Drain(deadline - absl::Now()).ok();
  }
  for (const StoreLevelStats& store : pools_->status().stores) {
    if (drained || store.queued_pages == 0) continue;
    return absl::DeadlineExceededError(absl::StrCat(store.queued_pages, " pages still wait for ",
                                                    store.name, " after ",
                                                    absl::FormatDuration(timeout)));
  }
  return absl::OkStatus();
}

}  // namespace internal

absl::StatusOr<HostCacheServer> HostCacheServer::Start(const HostCacheServerOptions& options) {
  KVTIER_ASSIGN_OR_RETURN(std::shared_ptr<internal::Server> server,
                          internal::Server::Start(options));
  return HostCacheServer(std::move(server));
}

bool HostCacheServer::AwaitUnused(absl::Duration timeout) const {
  return impl_->AwaitUnused(timeout);
}

absl::Status HostCacheServer::Stop(absl::Duration timeout) const { return impl_->Stop(timeout); }

}  // namespace kvtier
