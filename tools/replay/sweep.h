#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kvtier/geometry.h"
#include "kvtier/page_index.h"
#include "replay/options.h"

namespace kvtier::tools::replay {

struct SweepResult {
  struct Curve {
    EvictionPolicy policy;
    // One for each of `host_pages`.
    std::vector<int64_t> hit_tokens;
  };

  std::string workload;
  int64_t requests = 0;
  int64_t input_tokens = 0;
  // Ascending, and each once.
  std::vector<int64_t> host_pages;
  std::vector<Curve> curves;

  double HitRatio(const Curve& curve, size_t size) const {
    return static_cast<double>(curve.hit_tokens[size]) / input_tokens;
  }
};

// Plays the workload, one request at a time, through a PageIndex for each host size and policy.
absl::StatusOr<SweepResult> Sweep(const Options& options, const KvGeometry& geometry);

}  // namespace kvtier::tools::replay
