#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace kvtier::tools::serve {

struct Endpoint {
  std::string host;
  // 0 for any that is free.
  int port = 0;
};

struct MetricsServer {
  int port;
  // It serves until this is dropped.
  std::shared_ptr<void> running;
};

// Serves /metrics and /health over HTTP. It asks the server on `socket` each time, as a client
// would, so a server that engines cannot reach is not healthy.
absl::StatusOr<MetricsServer> ServeMetrics(const Endpoint& endpoint, const std::string& socket);

}  // namespace kvtier::tools::serve
