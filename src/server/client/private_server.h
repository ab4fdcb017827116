#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "kvtier/host_cache.h"

namespace kvtier::internal {

// Where the private server of an attachment listens: in a folder that is this user's alone.
absl::StatusOr<std::string> PrivateSocket(const std::string& attachment);

// Runs `kvtier serve --private`, and waits until that is ready or has failed. AlreadyExists if
// another process has been quicker.
absl::Status StartPrivateServer(const PrivateServer& server, const std::string& socket);

}  // namespace kvtier::internal
