#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/wire/messages.h"

namespace kvtier::internal {

// A new connection, and the reply to its first request.
struct Opening {
  MessageSocket connection;
  WireReply reply;
};

// The reply may be a refusal. Any other error names the socket.
absl::StatusOr<Opening> OpenWith(const std::string& socket, const WireRequest& request,
                                 absl::Time deadline, int descriptor = -1);

// One request on a connection of its own. A refusal is an error.
absl::StatusOr<WireReply> Ask(const std::string& socket, const WireRequest& request,
                              absl::Time deadline);

}  // namespace kvtier::internal
