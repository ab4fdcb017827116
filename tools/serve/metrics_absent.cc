#include "serve/metrics.h"

namespace kvtier::tools::serve {

absl::StatusOr<MetricsServer> ServeMetrics(const Endpoint& /*endpoint*/,
                                           const std::string& /*socket*/) {
  return absl::UnimplementedError(
      "--metrics needs cpp-httplib and prometheus-cpp, and kvtier was built without them");
}

}  // namespace kvtier::tools::serve
