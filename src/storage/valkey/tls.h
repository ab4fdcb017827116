#pragma once

#include <functional>
#include <memory>
#include <string>

#include "kvtier/stores.h"
#include "storage/valkey/channel.h"

namespace kvtier::internal {

// Makes a TLS channel on a socket to `host`, which may still be connecting. Thread-safe. A
// handshake that either side refuses ends the channel with FailedPrecondition.
using TlsStarter =
    std::function<absl::StatusOr<std::unique_ptr<Channel>>(int fd, const std::string& host)>;

// Reads the certificates and the key. Unimplemented in a build without TLS.
absl::StatusOr<TlsStarter> LoadTls(const ValkeyStoreOptions& options);

}  // namespace kvtier::internal
