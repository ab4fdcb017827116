#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/flags.h"
#include "kvtier/host_cache_server.h"
#include "serve/metrics.h"

namespace kvtier::tools::serve {

struct Options {
  HostCacheServerOptions server;
  std::optional<Endpoint> metrics;
  absl::Duration stop_timeout = absl::Seconds(60);
  bool is_private = false;
};

// Empty if the words asked for the help or the version.
absl::StatusOr<std::optional<Options>> ParseOptions(Flags& flags);

}  // namespace kvtier::tools::serve
