#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/client/link.h"
#include "server/client/membership.h"

namespace kvtier::internal {

// Joins one pool of the server on a socket, and starts that server if it is a private one.
// Constant.
class Joiner {
 public:
  struct Joined {
    Link link;
    std::shared_ptr<const Membership> membership;
  };

  // For pool number `pool` of `pools`. The attachment has its name.
  static absl::StatusOr<Joiner> Create(const ServerAddress& server,
                                       absl::Span<const PoolRequest> pools, int pool,
                                       const HostCacheOptions& options);

  const std::string& socket() const { return socket_; }
  const std::string& attachment() const { return join_.attachment; }
  int64_t page_bytes() const { return join_.pools[join_.pool].page_bytes(); }

  // Waits for a server that is starting, or for a private one that is stopping.
  absl::StatusOr<Joined> JoinFirst() const;
  // One try, for a process that has lost its server.
  absl::StatusOr<Joined> JoinAgain() const;

 private:
  Joiner(std::string socket, std::optional<PrivateServer> own, wire::JoinT join)
      : socket_(std::move(socket)), own_(std::move(own)), join_(std::move(join)) {}

  // Sets `worth_waiting` if another try may end otherwise.
  absl::StatusOr<Joined> Try(bool again, bool& worth_waiting) const;
  absl::StatusOr<Joined> Knock(bool again, bool& is_starting) const;

  std::string socket_;
  std::optional<PrivateServer> own_;
  wire::JoinT join_;
};

}  // namespace kvtier::internal
