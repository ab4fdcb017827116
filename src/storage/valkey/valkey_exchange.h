#pragma once

#include <functional>
#include <vector>

#include "storage/valkey/valkey_servers.h"

namespace kvtier::internal {

// The commands of one call, one for each item.
struct ValkeyBatch {
  struct Item {
    ValkeyServers::Server* server;
    int64_t bytes = 0;  // Of the page that it sends or expects.
  };

  // A healthy server may refuse these commands, and a proxy may do so by hanging up.
  bool optional = false;
  // The items' bytes come in the replies.
  bool reads = false;
  std::vector<Item> items;
  // Called when the item is about to be sent, perhaps more than once.
  std::function<Command(size_t item)> command;
  // Turns a reply that is no error into the item's result.
  std::function<absl::Status(size_t item, const Reply& reply)> result;
};

// Sends the batch, pipelined over several connections to each server, and follows redirects. It
// also renews the map of hash slots when that is due. A connection that is still owed a reply at
// the deadline is closed, so no reply can be taken for a later call's.
std::vector<absl::Status> RunBatch(ValkeyServers& servers, const ValkeyStoreOptions& options,
                                   const ValkeyBatch& batch, absl::Time deadline);

// Asks one server for the map of hash slots. Unimplemented if it is not part of a cluster. That
// includes a proxy that hangs up on the question, but answers a PING.
absl::Status FetchMap(ValkeyServers& servers, const ValkeyStoreOptions& options,
                      ValkeyServers::Server* server);

}  // namespace kvtier::internal
